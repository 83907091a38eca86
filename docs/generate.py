"""Bring the manual up to date with the code. The tests fail until this has been run.

    python docs/generate.py [--pictures]

It writes the reference pages, and the output that every example shows.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from docs import gallery
from docs.examples import PAGES, ROOT, refresh_page
from docs.reference import GENERATED

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (ROOT / "docs" / name).write_text(make(), encoding="utf-8")
    for page in PAGES:
        page.write_text(refresh_page(page), encoding="utf-8")
    if "--pictures" in sys.argv[1:]:
        gallery.main(gallery.OUTPUT_DIRECTORY)
