"""Long columns are worked through in batches, whose size must change no answer."""

import statistics

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.model import arrays
from nsysan.model.idle.partition import Partition, pack_intervals
from nsysan.model.intervals import Intervals, measure_union_by
from nsysan.model.statistics import summarize_by_name
from tests.resources import get_fixture_path


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr(arrays, "BATCH_SIZE", 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_base_1", "idle", "events", "processes", "graphs"])
@pytest.mark.sweep(1)
def test_a_review_is_the_same_in_small_batches(name, monkeypatch):
    whole = nsysan.review(get_fixture_path(name)).to_dict()
    monkeypatch.setattr(arrays, "BATCH_SIZE", 499 if name == "train_base_1" else 37)
    assert nsysan.review(get_fixture_path(name)).to_dict() == whole


def test_the_outer_of_two_calls_with_one_id_launches_across_batches(trace, tiny_batches):
    for start, end in [(12, 14), (1, 2), (3, 4), (10, 20), (10, 15)]:
        trace.add_call("cudaLaunchKernel", start, end, correlation=7 if start > 5 else start)
    trace.add_kernel(30, 40, correlation=7)
    assert nsysan.launches(trace.load()).totals.call_ns == 10


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 20))))
def test_a_group_union_continues_across_batches(tiny_batches, rows):
    groups, starts, lengths = np.array(sorted(rows), np.int64).reshape(-1, 3).T
    expected = [
        len(
            {
                t
                for members, start, length in rows
                if members == group
                for t in range(start, start + length)
            }
        )
        for group in range(3)
    ]
    assert measure_union_by(groups, starts, starts + lengths, 3).tolist() == expected


@given(st.lists(st.tuples(st.integers(-1, 5), st.booleans())))
def test_first_occurrences_are_marked_across_batches(tiny_batches, entries):
    rows, mask = np.array(entries, np.int64).reshape(-1, 2).T
    expected = [on and (row, True) not in entries[:n] for n, (row, on) in enumerate(entries)]
    assert arrays.mark_first_occurrences(rows, mask.astype(bool)).tolist() == expected


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from("abcdefgh"), st.integers(0, 99)), min_size=1), st.booleans()
)
def test_totals_by_name_match_the_standard_library(tiny_batches, rows, has_a_huge_one):
    rows = rows + [("z", 2**61)] * has_a_huge_one
    names, ends = zip(*rows, strict=True)
    table = summarize_by_name(
        pd.DataFrame({"name": pd.Categorical(names), "start_ns": 0, "end_ns": ends})
    )
    assert sorted(table["name"]) == sorted(set(names))
    for name, *actual in table.itertuples(index=False):
        members = [time for other, time in rows if other == name]
        deviation = statistics.stdev(members) if members[1:] else 0
        expected = [
            len(members),
            sum(members),
            statistics.mean(members),
            statistics.median(members),
        ]
        assert actual == pytest.approx([*expected, min(members), max(members), deviation])


@pytest.mark.parametrize("pitch_ns", [10, 10**7, 10**10])
def test_packed_intervals_round_trip_at_any_duration(pitch_ns):
    starts = -5 + pitch_ns * np.arange(5000)
    causes = Partition({"cause": pack_intervals(Intervals(starts, starts + 3)), "none": []})
    assert causes["cause"].starts.tolist() == starts.tolist()
    assert (causes.sum_cause("cause"), causes.sum_cause("none")) == (3 * 5000, 0)
    assert (
        causes.sum_cause("cause", Intervals.from_span(starts[9] + 1, starts[4009] + 2))
        == 3 * 4000 + 1
    )


@given(*[st.sets(st.integers(0, 40))] * 2)
def test_set_operations_continue_across_batches(tiny_batches, first, second):
    def to_intervals(ticks):
        return Intervals.from_bounds(list(ticks), [tick + 1 for tick in ticks])

    a, b = to_intervals(first), to_intervals(second)
    for result, ticks in [(a & b, first & second), (a - b, first - second)]:
        expected = to_intervals(ticks)
        assert result.starts.tolist() == expected.starts.tolist()
        assert result.ends.tolist() == expected.ends.tolist()
