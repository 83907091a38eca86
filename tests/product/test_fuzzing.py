import pytest

from tests.product.fuzzing import try_seed
from tests.resources import get_shared_path
from tests.sweeps import select_size

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", select_size([0], range(0, 200, 50)))
def test_mutated_inputs_are_read_or_refused_with_a_message(tmp_path, first):
    seeds = range(first, first + select_size(8, 50))
    assert {try_seed(seed, tmp_path) for seed in seeds} == {"read", "refused"}


def test_mutated_pytorch_traces_are_read_or_refused_with_a_message(tmp_path):
    seeds = range(select_size(4, 40))
    assert {try_seed(seed, tmp_path, "kineto") for seed in seeds} == {"read", "refused"}


def test_steps_whose_replay_has_no_gpu_work_get_a_review(tmp_path):
    get_shared_path("public/nsys")  # The seed picks its input from the whole collection.
    assert try_seed(4681, tmp_path) == "read"
