"""The time to load a large ncu CSV, against a bare `pandas.read_csv` of it.

python -m benchmarks.counters [ROW_COUNT]
"""

import csv
import random
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import pandas as pd

import ncuan

SAMPLES = Path(__file__).resolve().parent.parent / "fixtures/ncu"
TARGET_RATIO = 3
REPEAT_COUNT = 3


def read_sample(name: str) -> list[list[str]]:
    with (SAMPLES / name).open(newline="") as sample:
        return [row for row in csv.reader(sample) if len(row) > 5]


def write_details(path: Path, row_count: int, grouped: bool) -> None:
    """Write one row per metric. Nearly all values are distinct, which is the slow case."""
    header, *body = read_sample("flops.details.csv")
    value, launch_count = header.index("Metric Value"), len({row[0] for row in body})
    numbers = random.Random(0)
    with path.open("w", newline="") as output:
        writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(header)
        for index in range(row_count):
            copy, position = divmod(index, len(body))
            row = list(body[position])
            row[0] = str(int(row[0]) + copy * launch_count)
            text = format(numbers.randrange(10**8), "," if grouped else "")
            row[value] = f"{text}.{numbers.randrange(100):02}" if "." in row[value] else text
            writer.writerow(row)


def write_raw_page(path: Path, row_count: int) -> None:
    """Write one row per launch, with the three metrics of launch overhead."""
    header, units, *body = read_sample("known_work.overhead.csv")
    fields = [index for index, name in enumerate(header) if "__" not in name]
    metrics = {"gpu__time_duration.sum": "ns"}
    metrics |= dict.fromkeys(["sm__cycles_active.max", "sm__cycles_elapsed.max"], "cycle")
    numbers = random.Random(0)
    with path.open("w", newline="") as output:
        writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow([*(header[index] for index in fields), *metrics])
        writer.writerow([*(units[index] for index in fields), *metrics.values()])
        for launch in range(row_count):
            cells = [body[launch % len(body)][index] for index in fields[1:]]
            writer.writerow([launch, *cells, *(numbers.randrange(10**6) for _ in metrics)])


def main(row_count: int) -> None:
    writers = {
        "details page": partial(write_details, grouped=False),
        "details page with thousands separators": partial(write_details, grouped=True),
        "raw page": write_raw_page,
    }
    for name, write in writers.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "counters.csv")
            write(path, row_count)
            peer_s, ncuan_s = (
                min(timeit.repeat(partial(load, path), number=1, repeat=REPEAT_COUNT))
                for load in (pd.read_csv, lambda path: ncuan.load(path).metrics)
            )
            print(
                f"{name}, {row_count:,} rows, {path.stat().st_size / 1e6:.0f} MB: "
                f"ncuan.load {ncuan_s:.2f} s, pandas.read_csv {peer_s:.2f} s, "
                f"ratio {ncuan_s / peer_s:.2f} (target {TARGET_RATIO})"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
