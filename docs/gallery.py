"""Make every kind of page from the fixtures, and the pictures that the docs show.

    python -m docs.gallery [DIRECTORY]

The pages go to DIRECTORY, by default build/gallery. The pictures need Playwright and Chromium.
"""

import io
import os
import shlex
import shutil
import sys
from pathlib import Path

from docs.examples import PAGES as MANUAL
from docs.examples import ROOT, enter_temporary_directory, run_command

OUTPUT_DIRECTORY = ROOT / "build" / "gallery"
SAMPLE = "nsysan/examples/fp32.sqlite.xz"
TRAIN = "fixtures/nsys/train"
# Each page's command, and how much of it the picture shows, in pixels.
PAGES = {
    "utilization": (f"nsysan utilization {TRAIN}_base_1.sqlite.xz", 780),
    "idle": ("nsysan idle fixtures/nsys/idle.sqlite.xz --window gpu", 1130),
    "events": ("nsysan events fixtures/nsys/first_launch.sqlite.xz --measured 370.208us", 800),
    "launches": ("nsysan launches fixtures/nsys/idle.sqlite.xz", 760),
    "ranges": (f"nsysan ranges {TRAIN}_base_1.sqlite.xz", 680),
    "memory": ("nsysan memory fixtures/nsys/leak.sqlite.xz", 1000),
    "summary": ("nsysan summary fixtures/nsys/idle.sqlite.xz", 720),
    "throughput": (
        "nsysan throughput fixtures/nsys/flops.sqlite.xz --counters fixtures/ncu/flops.raw.csv",
        1280,
    ),
    "compare": (f"nsysan compare --before '{TRAIN}_base_*' --after '{TRAIN}_clipped_*'", 900),
    "report": ("nsysan report fixtures/field/blind/embed.sqlite.xz", 790),
    "report-with-baseline": (
        f"nsysan report {TRAIN}_slow_loader.sqlite.xz --baseline '{TRAIN}_base_*' "
        f"--counters {TRAIN}_base.ncu.csv.xz",
        900,
    ),
    "steps": (f"nsysan steps {TRAIN}_base_1.sqlite.xz", 1010),
    "critical-path": (f"nsysan critical-path {SAMPLE}", 900),
    "what-if": (f"nsysan what-if {SAMPLE} --class matmul=0.2", 520),
    "operators": ("nsysan operators fixtures/kineto/unfused.json.gz", 900),
    "history": ("nsysan history show train --db fixtures/history/schema_1.sqlite", 1460),
    "serving": ("nsysan serving fixtures/nsys/engine.sqlite.xz --model-size 735MB", 1010),
    "ranks": ("nsysan ranks fixtures/ranks", 1660),
    "overhead": (
        "ncuan overhead fixtures/ncu/null_grids.raw.csv fixtures/ncu/null_grids_flushed.raw.csv",
        1400,
    ),
    "counter-throughput": ("ncuan throughput fixtures/ncu/known_work.throughput.csv", 1400),
    "counters-report": ("ncuan report fixtures/ncu/tuning.raw.csv.xz", 1000),
    "diagnose": ("ncuan diagnose fixtures/ncu/kernels.raw.csv.xz", 1000),
}


def make_page(name: str, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    page = directory.resolve() / f"{name}.html"
    with enter_temporary_directory():
        run_command([*shlex.split(PAGES[name][0]), "--html", str(page)])
    return page


def take_screenshots(pages: dict[str, Path], directory: Path) -> None:
    from PIL import Image
    from playwright.sync_api import sync_playwright

    directory.mkdir(exist_ok=True)
    with sync_playwright() as playwright:
        chromium = os.environ.get("NSYSAN_CHROMIUM") or shutil.which("chromium")
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        manual = "".join(page.read_text("utf-8") for page in MANUAL)
        for name, page in pages.items():
            if f"images/{name}.png" not in manual:
                continue
            tab.set_viewport_size({"width": 1120, "height": PAGES[name][1]})
            tab.goto(page.as_uri())
            picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
            picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(
                directory / f"{name}.png", optimize=True
            )


def main(directory: Path) -> None:
    take_screenshots({name: make_page(name, directory) for name in PAGES}, ROOT / "docs" / "images")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else OUTPUT_DIRECTORY)
