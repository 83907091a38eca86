"""Synthetic runs with known times, and direct access to a history's database."""

from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from uuid import uuid4

import pandas as pd
import sqlalchemy as sa

import nsysan
from nsysan.history import store
from nsysan.history.database import locate_database, open_for_writing
from nsysan.history.summary import summarize_profile
from tests.resources import get_fixture_path, get_shared_path
from tests.support.builder import MS, US, NsysTrace


def write_marked_run(
    directory, *, kernel_us=2000, load_us=500, gpu="Test GPU", start=0, traced=None
):
    """Write five steps in which the host loads data, launches two kernels and synchronizes."""
    trace = NsysTrace(directory)
    trace.tables["TARGET_INFO_GPU"][0]["name"] = gpu
    if traced:
        trace.add("META_DATA_CAPTURE", name="CAPTURE_EVENT_TYPE", value=traced)
    now = start
    for step in range(5):
        ready = now + load_us * US
        middle = ready + 10 * US + MS
        end = middle + kernel_us * US + 10 * US
        trace.add_range(f"step {step}", now, end)
        trace.add_range("load", now, ready)
        trace.add_kernel(ready + 10 * US, middle, "fixed", launch=(ready + US, ready + 5 * US))
        trace.add_range("solve", ready + 6 * US, ready + 12 * US)
        trace.add_kernel(middle, end - 10 * US, "varied", launch=(ready + 7 * US, ready + 11 * US))
        trace.add_call("cudaDeviceSynchronize", ready + 20 * US, end - 5 * US)
        now = end
    return trace.save(f"{uuid4().hex}.sqlite")


def write_unmarked_run(
    directory, *, slower=1, extra_every=None, steps=24, names="abcdef", lost=None, start=0
):
    """Write a loop without ranges. Some steps can get an extra 2 µs kernel, or lose a kernel's
    record.
    """
    trace, now = NsysTrace(directory), start
    for step in range(steps):
        lengths = dict.fromkeys(names, round(slower * MS))
        if extra_every and step % extra_every == extra_every - 1:
            lengths["extra"] = 2 * US
        end = now + 50 * US
        for n, (name, length) in enumerate(lengths.items()):
            launch = (now + (1 + 5 * n) * US, now + (5 + 5 * n) * US)
            if name == lost:
                trace.add_call("cudaLaunchKernel", *launch)
            else:
                trace.add_kernel(end, end + length, name, launch=launch)
            end += length
        trace.add_call("cudaDeviceSynchronize", now + 100 * US, end + 5 * US)
        now = end + 10 * US
    return trace.save(f"{uuid4().hex}.sqlite")


def add_commits(db, directory, *commits):
    """Add a commit `cN` for each dictionary of `write_marked_run` options."""
    for number, options in enumerate(commits):
        run = write_marked_run(directory, start=number, **options)
        nsysan.history.add("bench", [run], f"c{number}", db)


@cache
def load_recorded_row(name):
    path = get_fixture_path(f"train_{name}")
    path = path if path.exists() else get_shared_path(f"profiles/train/{name}.sqlite")
    return {
        **summarize_profile(nsysan.load(path), "api", None, None)[0],
        "labels": {},
        "added_at": datetime.now(UTC),
    }


def store_rows(db, rows):
    """Each row, or each list of rows, is one commit, `cN`."""
    with open_for_writing(locate_database(db)) as connection:
        for number, commit_rows in enumerate(rows):
            commit_id = store.register_commit(connection, "bench", f"c{number}", None)
            for row in commit_rows if isinstance(commit_rows, list) else [commit_rows]:
                store.insert_run(connection, commit_id, row)


def make_timed_row(wall_ms, gpu_ms=20):
    times = {"wall_ns": wall_ms * MS, "gpu_ns": gpu_ms * MS, "fingerprint": uuid4().hex}
    return {**load_recorded_row("base_1"), **times}


def to_runs_frame(rows):
    """Return `rows` as the store would."""
    return pd.DataFrame(rows).assign(id=range(len(rows)), commit=list(map(str, range(len(rows)))))


@contextmanager
def open_connection(db):
    where = locate_database(db)
    engine = sa.create_engine(where.url, poolclass=sa.NullPool, connect_args=dict(where.options))
    with engine.begin() as connection:
        yield connection


def dump_tables(db):
    with open_connection(db) as connection:
        return {
            table: connection.exec_driver_sql(f"SELECT * FROM {table}").all()
            for table in sa.inspect(connection).get_table_names()
        }
