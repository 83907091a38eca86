"""The interval arithmetic against sets of single nanoseconds."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nsysan.model.host.nvtx import RangeStack
from nsysan.model.intervals import Intervals, measure_concurrency, measure_union_by

pytestmark = pytest.mark.slow

spans = st.lists(
    st.tuples(st.integers(-20, 80), st.integers(0, 25)).map(lambda s: (s[0], s[0] + s[1])),
    max_size=12,
)


def to_tick_set(pairs):
    return {tick for start, end in pairs for tick in range(start, end)}


def to_bound_arrays(pairs):
    return np.array(pairs, np.int64).reshape(-1, 2).T


def list_members(intervals):
    assert (intervals.ends > intervals.starts).all()
    assert (intervals.starts[1:] >= intervals.ends[:-1]).all()
    return to_tick_set(zip(intervals.starts, intervals.ends, strict=True))


@settings(max_examples=300)
@given(spans, spans)
def test_set_operations_match_sets(first, second):
    a, b = (
        Intervals.from_bounds(*to_bound_arrays(first)),
        Intervals.from_bounds(*to_bound_arrays(second)),
    )
    assert list_members(a) == to_tick_set(first)
    assert a.total == len(to_tick_set(first))
    assert list_members(a & b) == to_tick_set(first) & to_tick_set(second)
    assert list_members(a | b) == to_tick_set(first) | to_tick_set(second)
    assert list_members(a - b) == to_tick_set(first) - to_tick_set(second)
    assert a.measure_overlap(*to_bound_arrays(second)).tolist() == [
        len(to_tick_set(first) & to_tick_set([s])) for s in second
    ]
    assert a.contains_times(np.arange(-25, 110)).tolist() == [
        t in to_tick_set(first) for t in range(-25, 110)
    ]


@given(spans)
def test_a_small_set_intersects_a_large_one(few):
    many = [(start, start + 2) for start in range(-1500, 1500, 3)]
    a, b = (
        Intervals.from_bounds(*to_bound_arrays(few)),
        Intervals.from_bounds(*to_bound_arrays(many)),
    )
    assert list_members(a & b) == to_tick_set(few) & to_tick_set(many)
    assert list_members(b - a) == to_tick_set(many) - to_tick_set(few)


@settings(max_examples=300)
@given(spans, spans, st.integers(1, 6))
def test_concurrency_matches_counting(work, window, max_count):
    depth = Counter(tick for span in work for tick in to_tick_set([span]) & to_tick_set(window))
    expected = Counter(min(level, max_count) for level in depth.values())
    actual = measure_concurrency(
        *to_bound_arrays(work), Intervals.from_bounds(*to_bound_arrays(window)), max_count
    )
    assert {level: time for level, time in enumerate(actual, 1) if time} == expected


@given(st.lists(spans, max_size=4))
def test_each_group_has_its_own_union(groups):
    rows = sorted((number, *span) for number, group in enumerate(groups) for span in group)
    owners, starts, ends = np.array(rows, np.int64).reshape(-1, 3).T
    assert measure_union_by(owners, starts, ends, len(groups)).tolist() == [
        len(to_tick_set(g)) for g in groups
    ]


@settings(max_examples=200)
@given(spans.filter(bool))
def test_the_innermost_range_is_the_open_one_that_began_last(ranges):
    ranges = sorted(ranges, key=lambda span: (span[0], -span[1]))
    stack = RangeStack(np.arange(len(ranges)), *to_bound_arrays(ranges))
    expected = [
        max((n for n, (a, b) in enumerate(ranges) if a <= t < b), default=-1)
        for t in range(-25, 110)
    ]
    assert stack.find_innermost(np.arange(-25, 110)).tolist() == expected
