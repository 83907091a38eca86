"""Settings and fixtures for all tests."""

import gc
import io
import json
import os
import pickle
import sys
import zlib
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests import sweeps

# An unexpected exception must fail a test, not become a one-line message.
os.environ["NSYSAN_DEBUG"] = "1"
# Without bytecode, every process that a test starts would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The same settings as in the CLI.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="Run every case of the long sweeps.")


def pytest_configure(config):
    sweeps.IS_FULL = config.getoption("--sweep")
    settings.register_profile(
        "seeded",
        max_examples=sweeps.select_size(8, 40),
        derandomize=True,
        # Shrinking a failure can take minutes.
        phases=sweeps.select_size([Phase.explicit, Phase.generate], list(Phase)),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Keep the same n cases of each test marked `sweep(n)`, unless a test is named."""
    if sweeps.IS_FULL or any("::" in argument for argument in config.args):
        return
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            cases[item.function].append(item)
    deselected = set()
    for function_items in cases.values():
        function_items.sort(key=lambda item: zlib.crc32(item.name.encode()))
        deselected.update(function_items[function_items[0].get_closest_marker("sweep").args[0] :])
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["NSYSAN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def real_workers():
    """Disable `without_workers`, for tests of the worker processes."""


@pytest.fixture(autouse=True)
def without_workers(request, monkeypatch):
    """Run rank tasks in this process, which is faster. Tasks and results must still pickle."""

    def run_in_this_process(task, paths, jobs):
        for number, path in enumerate(paths):
            yield number, pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(task))(path)))

    if "real_workers" not in request.fixturenames and not sweeps.IS_FULL:
        monkeypatch.setattr("nsysan.distributed.tasks.run_in_processes", run_in_this_process)


@dataclass
class CommandOutcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} in JSON"))

    def assert_fails(self, code, *phrases):
        """Assert the exit code, one line on standard error, and nothing on standard output."""
        assert (self.code, self.out) == (code, ""), self.err
        assert len(self.err.splitlines()) == 1, self.err
        for phrase in phrases:
            assert phrase in self.err


@pytest.fixture
def run(capsys, monkeypatch):
    """Run `nsysan` or `ncuan` in this process: `run("nsysan", "idle", path)`."""

    def run_command(program, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            import_module(f"{program}.cli").main()
        return CommandOutcome(stop.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory for a user's program, which runs on one thread."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return directory
