import contextlib
from unittest.mock import patch

import ncuan
import nsysan
from tests.resources import FIXTURES
from tests.support.simulated_tuning import tune_simulation
from tests.support.user_programs import TRAINING_LOOP, write_mock_tool, write_program


def tune_on_a_shared_gpu(_):
    with patch("nsysan.tuning.runner._query_utilization", return_value=90):
        return tune_simulation(
            lambda config: 5 if config.changes else 10,
            lambda *_: 0.0,
            observed={"gpu_uuid": "0"},
            is_stable=False,
        )


def record_on_the_cpu(directory):
    with contextlib.chdir(directory):
        return nsysan.record(write_program(TRAINING_LOOP, "while True: step(torch.randn(4, 8))"))


def record_to_the_launch_limit(directory):
    source = str(FIXTURES / "ncu/flops.raw.csv")
    body = f"import shutil\nshutil.copy({source!r}, arguments[arguments.index('--log-file') + 1])"
    with (
        contextlib.chdir(directory),
        patch.dict("os.environ", NSYSAN_NCU=write_mock_tool("ncu", body)),
        patch("ncuan.recording._MAX_LAUNCH_COUNT", 3),
    ):
        return ncuan.record("./app", "kernels.csv")


CASES = {
    **dict.fromkeys(
        ["measured_gain", "nothing_to_compare", "gpu_shared", "unstable_step"], tune_on_a_shared_gpu
    ),
    "search_incomplete": lambda _: tune_simulation(lambda config: 10, budget="10s"),
    "cpu_only": record_on_the_cpu,
    "launch_limit": record_to_the_launch_limit,
}
