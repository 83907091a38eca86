"""Seeded mutations of every kind of input. For a long run:

python -m tests.product.fuzzing FIRST_SEED COUNT [FAMILY]
"""

import lzma
import random
import re
import signal
import sqlite3
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import ncuan
import nsysan
import nsysan.history
from nscommon.result import build_document, render_document
from nsysan.importers.text.timings import load_timings
from tests.ncuan.builders import load_diagnosis_columns
from tests.nsysan.importers import test_printed as printed
from tests.product.fuzzing_traces import apply_json_mutation, build_traces
from tests.resources import FIXTURES, SHARED, get_fixture_path

TIMEOUT_SECONDS = 60
"""Of CPU time."""
COMMANDS_PER_INPUT = 3
VALUES = [
    "NULL",
    0,
    -1,
    1,
    2**31,
    2**32 - 1,
    2**62,
    2**63 - 1,
    -(2**63),
    1.5,
    1e300,
    "'text'",
    "''",
    "x'ff00'",
]
TOKENS = [
    b"",
    b"0",
    b"-1",
    b"nan",
    b"1e999",
    b"9" * 30,
    b"1,5",
    b"1.2.3",
    b"n/a",
    b'"',
    b"\xff",
    b"\0",
    "²".encode(),
]


@cache
def load_originals():
    """(family, content) of each input to mutate."""
    names = ("first_launch", "events_traced", "capture_range", "graphs", "processes", "leak")
    matches = [("database", lzma.decompress(get_fixture_path(name).read_bytes())) for name in names]
    texts = (printed.NSYS_TRACE, printed.NVPROF_CSV, printed.NVPROF_TEXT, printed.STATS)
    matches += [("printed", text.encode()) for text in texts]
    matches += [("kineto", text) for text in build_traces()]
    matches.append(("timings", (FIXTURES / "nsys" / "events.timings.csv").read_bytes()))
    matches.append(("packed", get_fixture_path("first_launch").read_bytes()))
    matches.append(("counters", (FIXTURES / "ncu" / "flops.ncu-rep").read_bytes()))
    matches += [("counters", load_diagnosis_columns("kernels.raw.csv.xz").encode())] * 6
    patterns = {
        "counters": [
            (FIXTURES, "ncu/*"),
            (SHARED, "public/ncu/*.[ct]*"),
            (SHARED, "public/nvprof/[fm]*"),
        ],
        "database": [(SHARED, "public/nvprof/v[18][2_]*"), (SHARED, "public/nsys/2022*")],
        "printed": [(SHARED, "public/nsys/*.txt"), (SHARED, "public/nvprof/[gs]*")],
    }
    for family, offsets in patterns.items():
        paths = sorted(path for directory, pattern in offsets for path in directory.glob(pattern))
        paths = [path for path in paths if path.suffix not in ("", ".md", ".sh", ".cu", ".py")]
        maximum = 10**6 if family == "database" else 60_000
        matches += [(family, path.read_bytes()) for path in paths if path.stat().st_size < maximum]
    return matches


def apply_byte_mutation(data, rng):
    data = bytearray(data)
    if rng.random() < 0.3:
        return data[: rng.randrange(len(data))]
    for _ in range(rng.choice([1, 4, 40])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return data


def apply_text_mutation(data, rng):
    lines = data.split(b"\n")
    for _ in range(rng.choice([1, 2, 6])):
        at, action = rng.randrange(len(lines)), rng.random()
        if action < 0.15:
            lines[at] = b""
        elif action < 0.3:
            lines.insert(rng.randrange(len(lines)), lines[at])
        elif action < 0.4:
            lines[at] = lines[at][: rng.randrange(len(lines[at]) + 1)]
        elif tokens := list(re.finditer(rb"[\d.]+" if action < 0.8 else rb"\w+|\W", lines[at])):
            word = rng.choice(tokens)
            lines[at] = lines[at][: word.start()] + rng.choice(TOKENS) + lines[at][word.end() :]
    return b"\n".join(lines)


def apply_table_mutation(path, rng):
    """Damage that leaves a valid database: wrong values and types, and missing parts."""
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = off")
        names = [
            name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        ]
        names = [
            n
            for n in names
            if not n.startswith(("ENUM", "sqlite")) and db.execute(f"SELECT 1 FROM {n}").fetchone()
        ]
        weights = [5 if name.startswith(("CUPTI", "NVTX")) else 1 for name in names]
        for table in dict.fromkeys(rng.choices(names, weights, k=rng.choice([1, 1, 3]))):
            column = rng.choice([row[1] for row in db.execute(f"PRAGMA table_info({table})")][:16])
            rows = f"rowid % {rng.choice([1, 2, 7])} = 0"
            action = rng.choice(
                [
                    *[f"UPDATE {table} SET `{column}` = {rng.choice(VALUES)} WHERE {rows}"] * 5,
                    f"UPDATE {table} SET `{column}` = `{column}` + "
                    f"{rng.randrange(-(10**7), 10**7)} WHERE {rows}",
                    f"DELETE FROM {table} WHERE {rows}",
                    f"INSERT INTO {table} SELECT * FROM {table}",
                    f"ALTER TABLE {table} RENAME COLUMN `{column}` TO gone",
                    f"DROP TABLE {table}",
                ]
            )
            # A copy has no constraints to refuse the damage.
            db.executescript(
                f"CREATE TABLE copy AS SELECT * FROM {table}; DROP TABLE {table}; ALTER TABLE "
                f"copy RENAME TO {table}; {action}"
            )


def run_ranks(path):
    """In this process: a worker would turn any exception into an error message."""

    def run_sequentially(task, paths, *_):
        return [task(nsysan.load(each)) for each in paths]

    other = path.with_name("other")
    other.write_bytes(path.read_bytes())
    with mock.patch("nsysan.analyses.ranks.reading.map_profiles", run_sequentially):
        return nsysan.ranks([path, other], explain_idle=True)


def run_history(profile, database):
    database.unlink(missing_ok=True)
    for commit in ("first", "second"):
        render_document(
            build_document(nsysan.history.add("run", [profile], commit, database)), "text"
        )
    return nsysan.history.show("run", database)


def list_analyses(family, path):
    if family == "timings":
        load_timings(path)
    elif family == "counters":
        profile = ncuan.load(path)
        yield from (
            lambda a=a: a(profile)
            for a in (ncuan.metrics, ncuan.diagnose, ncuan.overhead, ncuan.throughput)
        )
        yield lambda: ncuan.compare(profile, profile)
        yield lambda: ncuan.review(profile)
    else:
        profile = nsysan.load(path)
        yield lambda: nsysan.review(profile)
        yield lambda: nsysan.steps(profile)
        yield lambda: nsysan.critical_path(profile)
        yield lambda: nsysan.what_if(profile, kernels={"*": 0.5})
        yield lambda: nsysan.what_if(profile, ranges={"*": 0}, no_sync=["*"], graph=["*"])
        yield lambda: nsysan.memory(profile)
        yield lambda: nsysan.compare(profile, profile)
        yield lambda: run_ranks(path)
        yield lambda: run_history(profile, path.with_name("history.db"))
        yield lambda: nsysan.events(profile, measured_ns=[53_000] if family == "printed" else None)
        yield lambda: nsysan.ranges(profile, "session")
        yield lambda: nsysan.operators(profile)
        yield lambda: nsysan.serving(profile)
        yield lambda: nsysan.timeline(profile, path.with_name("timeline.json"))


def try_seed(seed, directory, only=None):
    """Return "read" or "refused". Any other exception is a bug."""
    rng = random.Random(seed)
    family, data = rng.choice([each for each in load_originals() if only in (None, each[0])])
    path = directory / "input"
    if family == "database" and rng.random() < 0.75:
        path.write_bytes(data)
        apply_table_mutation(path, rng)
    elif family == "kineto" and rng.random() < 0.75:
        path.write_bytes(apply_json_mutation(data, rng))
    else:
        is_text = family not in ("database", "packed") and not data.startswith(b"NVR")
        path.write_bytes(
            (apply_text_mutation if is_text and rng.random() < 0.75 else apply_byte_mutation)(
                data, rng
            )
        )
    try:
        commands = list(list_analyses(family, path))
        for analysis in rng.sample(commands, min(len(commands), COMMANDS_PER_INPUT)):
            with suppress(nsysan.MissingData, nsysan.UsageError):
                document = build_document(analysis())
                for form in ("json", rng.choice(["text", "text", "csv", "markdown", "html"])):
                    render_document(document, form)
    except nsysan.ProfileError:
        return "refused"
    return "read"


def main(first, count, only=None):
    def raise_timeout(*_):
        raise SystemError("no answer")

    signal.signal(signal.SIGPROF, raise_timeout)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(first, first + count):
            signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
            try:
                outcomes[try_seed(seed, Path(directory), only)] += 1
            except Exception as error:
                frames = [
                    f
                    for f in traceback.extract_tb(error.__traceback__)
                    if "site-packages" not in f.filename
                ]
                print(
                    f"seed {seed}: {Path(frames[-1].filename).name}:{frames[-1].lineno} "
                    f"{error!r:.150}",
                    flush=True,
                )
                outcomes["fault"] += 1
    print(dict(outcomes))
    return outcomes["fault"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
