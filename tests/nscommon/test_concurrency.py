import sys
import threading

import pytest

import nsysan
from nscommon.caching import memoize
from nscommon.concurrency import map_in_threads, prefetch_results
from tests.resources import get_fixture_path

TRAINING_PROFILE = get_fixture_path("train_base_1")


class Owner:
    call_count = 0


def test_map_in_threads_keeps_the_order():
    assert list(map_in_threads(str, range(50))) == [str(number) for number in range(50)]


def test_a_prefetched_result_is_computed_once():
    owner, has_started = Owner(), threading.Event()

    @memoize
    def count_calls(owner):
        owner.call_count += 1
        has_started.set()
        return sum(range(200_000))

    with prefetch_results(lambda: count_calls(owner)):
        has_started.wait(1)
        assert count_calls(owner) == 19_999_900_000
    assert owner.call_count == 1


def test_a_failed_prefetch_raises_only_where_its_result_is_needed():
    owner, interval = Owner(), sys.getswitchinterval()

    @memoize
    def raise_error(owner):
        raise ValueError("no loop")

    with prefetch_results(lambda: raise_error(owner)), pytest.raises(ValueError, match="no loop"):
        raise_error(owner)
    assert sys.getswitchinterval() == pytest.approx(interval)


@pytest.mark.parametrize("analyze", [nsysan.review, nsysan.idle, nsysan.launches])
def test_prefetching_does_not_change_a_result(analyze, monkeypatch):
    expected = analyze(nsysan.load(TRAINING_PROFILE)).to_dict()
    monkeypatch.setattr("nsysan.analyses.runner._MIN_PREFETCH_KERNELS", 0)
    assert analyze(nsysan.load(TRAINING_PROFILE)).to_dict() == expected
