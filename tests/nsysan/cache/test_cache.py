"""Cached tables never change a result, even if they are stale or corrupt."""

import lzma
import os
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nscommon.diagnostics import WARNING_CODES
from nscommon.schema import StoredColumn
from nsysan.cache import profile_store
from nsysan.cache.directory import list_entries, remove_entries
from nsysan.cache.serialization import read_value, write_value
from tests.resources import FIXTURES, get_fixture_path, unpack_fixture
from tests.support.builder import CUPTI, MS, US, NsysTrace, get_single_row, list_warning_codes
from tests.sweeps import select_size

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The table cache directory, configured to also cache small and new files."""
    monkeypatch.setenv("NSYSAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(profile_store, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(profile_store, "_TICK_NS", -1)
    monkeypatch.setattr(profile_store, "_MIN_FREE_DISK_BYTES", 0)
    return tmp_path / "cache" / "tables"


@pytest.fixture
def path(tmp_path):

    trace = NsysTrace(tmp_path)
    trace.add_kernel(MS, 2 * MS, launch=(MS - 9 * US, MS - 5 * US))
    trace.add_kernel(5 * MS, 7 * MS, launch=(5 * MS - 9 * US, 5 * MS - 5 * US))
    return trace.save()


def get_busy_ns(profile):
    return get_single_row(nsysan.utilization(profile).devices)["busy_ns"]


def patch_open_to_fail(monkeypatch):
    monkeypatch.setattr(
        "nsysan.importers.loader._import_file", lambda _: pytest.fail("the file was opened")
    )


def extend_kernel_durations(path):
    """In place, with the same size and the same mtime."""
    before = path.stat()
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"UPDATE {CUPTI}KERNEL SET end = end + {MS}")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    "profile",
    [
        *map(get_fixture_path, ["train_base_1", "idle", "events", "processes", "leak", "graphs"]),
        FIXTURES / "kineto" / "unfused.json.gz",
    ],
    ids=lambda path: path.name,
)
@pytest.mark.sweep(2)
def test_a_second_review_is_identical_and_does_not_open_the_file(cache, monkeypatch, profile):
    with monkeypatch.context() as off:
        off.setenv("NSYSAN_CACHE_DIR", "off")
        expected = nsysan.review(profile)
    assert not cache.exists()
    assert nsysan.review(profile).to_dict() == expected.to_dict()
    patch_open_to_fail(monkeypatch)
    second = nsysan.review(profile)
    assert (second.to_dict(), str(second)) == (expected.to_dict(), str(expected))
    for name, part in second.parts.items():
        for field, value in vars(part).items() if part else ():
            if isinstance(value, pd.DataFrame):
                pd.testing.assert_frame_equal(value, getattr(expected.parts[name], field))


@pytest.mark.slow
def test_each_analysis_window_and_gpu_has_its_own_tables(cache, tmp_path, monkeypatch):
    profile, others = unpack_fixture("idle", tmp_path), [nsysan.idle, nsysan.launches]
    analyses = [
        (question, *choices)
        for question in [nsysan.utilization, nsysan.summary, *select_size([], others)]
        for choices in [("api",), ("gpu",), ("nvtx:host_sleeps",), ("550ms:600ms", 0)]
    ]
    cached = [analyze(profile, *choices).to_dict() for analyze, *choices in analyses * 2]
    monkeypatch.setenv("NSYSAN_CACHE_DIR", "off")
    assert cached == [analyze(profile, *choices).to_dict() for analyze, *choices in analyses] * 2


@pytest.mark.slow
def test_a_changed_file_is_read_again_and_its_old_tables_are_evicted(cache, path):
    assert get_busy_ns(path) == 3 * MS
    old = set(cache.iterdir())
    extend_kernel_durations(path)
    assert get_busy_ns(path) == 5 * MS
    assert not old & set(cache.iterdir())


def test_a_change_that_is_still_in_the_write_ahead_log_counts(cache, path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = wal; CREATE TABLE notes (text)")
        assert get_busy_ns(path) == 3 * MS
        db.executescript(f"UPDATE {CUPTI}KERNEL SET end = end + {MS}")
        assert get_busy_ns(path) == 5 * MS


def test_cached_and_fresh_columns_never_come_from_two_recordings(cache, path):
    get_busy_ns(path)
    profile = nsysan.load(path)
    extend_kernel_durations(path)
    assert get_busy_ns(profile) == 3 * MS
    with pytest.raises(nsysan.UnreadableInput, match="was changed or removed after it was loaded"):
        nsysan.launches(profile)


def test_a_file_written_within_one_clock_tick_is_not_cached(cache, path, monkeypatch):
    monkeypatch.setattr(profile_store, "_TICK_NS", 10**12)
    assert (get_busy_ns(path), cache.exists()) == (3 * MS, False)


@pytest.mark.slow
def test_a_new_report_beside_a_cached_export_is_detected(cache, path, monkeypatch):
    assert "stale_export" not in list_warning_codes(nsysan.utilization(path))
    path.with_suffix(".nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    os.utime(path.with_suffix(".nsys-rep"), (2 * 10**9, 2 * 10**9))
    assert "stale_export" in list_warning_codes(nsysan.utilization(path))
    # A second command imports no importer, and so must register the warning's code itself.
    monkeypatch.delitem(WARNING_CODES, "stale_export")
    assert "stale_export" in list_warning_codes(nsysan.utilization(path))
    assert WARNING_CODES["stale_export"].decisive


def test_another_versions_tables_are_not_used(cache, path, monkeypatch):
    get_busy_ns(path)
    monkeypatch.setattr(profile_store, "_hash_source_code", lambda: b"another")
    assert "kernels.start_ns" not in nsysan.load(path).store


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[: len(data) // 2], id="cut"),
        pytest.param(lambda data: bytes(len(data)), id="zeros"),
        pytest.param(
            lambda data: data.replace((7 * MS).to_bytes(4, "little"), bytes(4)).replace(
                (3 * MS).to_bytes(4), bytes(4)
            ),
            id="one value",
        ),
    ],
)
def test_corrupt_tables_are_recomputed(cache, path, damage, monkeypatch):
    expected = nsysan.utilization(path).to_dict()
    for entry in cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert nsysan.utilization(path).to_dict() == expected
    patch_open_to_fail(monkeypatch)
    assert nsysan.utilization(path).to_dict() == expected


def test_a_compressed_file_is_not_unpacked_again(cache, path, monkeypatch):
    packed = path.with_suffix(".xz")
    packed.write_bytes(lzma.compress(path.read_bytes()))
    get_busy_ns(packed)
    monkeypatch.setattr("nsysan.importers.loader.InputFile", None)
    assert get_busy_ns(packed) == 3 * MS


@pytest.mark.slow
def test_commands_share_the_cache_while_it_is_cleared(cache, path):

    def run_command(number):
        if number % 3 == 2:
            remove_entries(list_entries())
        return get_busy_ns(path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run_command, range(24))) == {3 * MS}
    assert not list(cache.glob("*.part"))


@pytest.mark.slow
def test_eviction_enforces_the_size_limit_and_keeps_user_files(cache, path, tmp_path, monkeypatch):
    cache.mkdir(parents=True)
    (user_file := cache / "kernels.arrow").write_bytes(b"data")
    monkeypatch.setenv("NSYSAN_CACHE_GB", "0.00002")
    for profile in (path, unpack_fixture("graphs", tmp_path), path):
        nsysan.utilization(profile)
        assert 0 < sum(entry.stat().st_size for entry in cache.iterdir()) - 4 <= 20_000
    assert (get_busy_ns(path), user_file.exists()) == (3 * MS, True)


def test_the_command_shows_and_clears_the_cache(run, cache, path, monkeypatch):
    get_busy_ns(path)
    (user_file := cache / "notes.txt").write_text("mine")
    assert "kB of tables. Its limit is 20.00 GB." in run("nsysan", "cache").out
    assert "0 B of tables" in run("nsysan", "cache", "--clear").out
    assert list(cache.iterdir()) == [user_file]
    monkeypatch.setenv("NSYSAN_CACHE_GB", "plenty")
    run("nsysan", "utilization", path).assert_fails(2, "NSYSAN_CACHE_GB", "number of gigabytes")
    monkeypatch.setenv("NSYSAN_CACHE_DIR", "off")
    assert "is off" in run("nsysan", "cache").out


def test_a_small_input_skips_the_cache(cache, path, monkeypatch):
    monkeypatch.setattr(profile_store, "MIN_CACHED_BYTES", path.stat().st_size + 1)
    assert (get_busy_ns(path), cache.parent.exists()) == (3 * MS, False)


@pytest.mark.slow
@posix_only
def test_the_files_are_private_and_hold_no_environment(cache):
    nsysan.idle(get_fixture_path("first_launch"))
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in cache.iterdir()} == {0o600}
    assert not any(b"canary" in entry.read_bytes() for entry in cache.iterdir())


@posix_only
def test_another_users_directory_is_not_used(cache, path, monkeypatch):
    get_busy_ns(path)
    monkeypatch.setattr(os, "getuid", lambda: cache.stat().st_uid + 1)
    assert "kernels.start_ns" not in nsysan.load(path).store


def test_an_unwritable_cache_changes_no_result(cache, path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(profile_store, "write_value", raise_disk_full)
    assert (get_busy_ns(path), list(cache.iterdir())) == (3 * MS, [])


@pytest.mark.slow
@given(
    st.lists(st.none() | st.integers(-(2**63), 2**63 - 1) | st.integers(-200, 200), max_size=5),
    st.lists(st.none() | st.text(max_size=3), min_size=5, max_size=5),
)
def test_a_frame_round_trips(tmp_path_factory, ids, names):
    names = names[: len(ids)]
    frame = pd.DataFrame(
        {
            "id": pd.array(ids, "Int64"),
            "flag": pd.array([None if i is None else i > 0 for i in ids], "boolean"),
            "name": pd.Categorical(names),
            "text": pd.Series(names, dtype=object),
            "share": pd.array(ids, "Float64").to_numpy(float, na_value=float("nan")),
        }
    )[::-1]
    path = tmp_path_factory.mktemp("value") / "frame.arrow"
    with path.open("wb") as file:
        write_value(frame, file)
    pd.testing.assert_frame_equal(read_value(path, pd.DataFrame), frame)


@pytest.mark.slow
@given(st.lists(st.none() | st.integers(-(2**63), 2**63 - 1) | st.integers(-200, 200), min_size=1))
def test_a_long_column_of_ids_keeps_its_values_and_its_type(ids):
    values = pd.Series(pd.array(ids, "Int64").repeat(2**16 // len(ids) + 1))
    pd.testing.assert_series_equal(StoredColumn.from_series(values, "Int64", 0).to_series(), values)


@pytest.mark.parametrize("question", [nsysan.summary, nsysan.launches])
def test_editing_a_result_does_not_change_the_next_result(question):
    profile = nsysan.load(get_fixture_path("first_launch"))
    first = question(profile)
    expected = first.to_dict()
    for table in vars(first).values():
        if isinstance(table, pd.DataFrame):
            table["mine"] = 1
    assert question(profile).to_dict() == expected


def test_each_step_pattern_has_its_own_cache_key(cache, tmp_path):
    trace = NsysTrace(tmp_path)
    for n in range(12):
        trace.add_range("inner", n * MS, (n + 1) * MS - US)
        trace.add_kernel(n * MS + 9 * US, n * MS + 500 * US, launch=(n * MS + US, n * MS + 5 * US))
        if n % 3 == 0:
            trace.add_range("outer", n * MS, (n + 3) * MS - US)
    path = trace.save()
    counts = [len(nsysan.steps(path, step=name).steps) for name in ("inner", "outer") * 2]
    assert counts == [12, 4, 12, 4]
