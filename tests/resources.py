"""External resources of the tests: profiles, NVIDIA's tools, a browser and optional packages.

A test skips with a reason if one is missing. Under NSYSAN_REQUIRE_ALL a missing tool or package is
a failure.
"""

import importlib
import lzma
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"


def skip_or_fail(reason):
    if os.environ.get("NSYSAN_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def get_shared_path(relative_path):
    """Return a path in the reference collection beside the checkout, or skip the test."""
    path = SHARED / relative_path
    if not path.exists():
        pytest.skip(f"needs the reference profiles in ../shared ({relative_path})")
    return path


def list_shared_paths(*patterns):
    """Return relative paths to parametrize with; without the collection, one that skips."""
    paths = [path.relative_to(SHARED) for pattern in patterns for path in SHARED.glob(pattern)]
    return sorted(map(str, paths)) or [patterns[0]]


def require_tool(name):
    """Return the program in NSYSAN_<NAME> or on PATH, such as `nsys` or `chromium`."""
    path = os.environ.get(f"NSYSAN_{name.upper()}") or shutil.which(name)
    if not path:
        skip_or_fail(f"needs {name} on PATH or in NSYSAN_{name.upper()}")
    return path


def require_package(name):
    """Import and return an optional package."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return skip_or_fail(f"needs the Python package {name}")


def get_fixture_path(name):
    """Return the path of a bundled timeline, given its name without suffixes."""
    return FIXTURES / "nsys" / f"{name}.sqlite.xz"


def unpack_fixture(name, directory):
    """Write a bundled timeline to `directory` as an uncompressed database."""
    path = directory / f"{name}.sqlite"
    path.write_bytes(lzma.decompress(get_fixture_path(name).read_bytes()))
    return path


def edit_fixture(name, directory, sql):
    """Unpack a bundled timeline, and run `sql` on it."""
    path = unpack_fixture(name, directory)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(sql)
    return path
