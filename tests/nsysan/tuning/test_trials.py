"""Injection and isolation in real programs, on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nscommon.errors import UsageError
from nsysan.recording.injected.protocol import RunConfig
from nsysan.recording.launcher import run_program
from nsysan.tuning.changes import CHANGES
from nsysan.tuning.isolation import SANDBOX_MODES, create_isolation
from tests.support.user_programs import (
    FRAMEWORK_PROGRAMS,
    TRAINING_LOOP,
    find_line,
    list_leftover_processes,
    write_framework_program,
    write_program,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

WRITING_PROGRAM = """
import os, pathlib, shutil, subprocess, sys, tempfile
elsewhere = pathlib.Path(sys.argv[1])
with open("log.csv", "a") as log:
    log.write(" new")
assert open("log.csv").read() == "old new"
os.makedirs("out/run")
pathlib.Path("out/run/last.tmp").write_text("new")
os.replace("out/run/last.tmp", "last.pt")
assert pathlib.Path("last.pt").read_text() == "new" and os.listdir("out") == ["run"]
shutil.rmtree("checkpoints")
assert not os.path.exists("checkpoints")
(elsewhere / "notes.txt").write_text("new")
(pathlib.Path(os.environ["TORCH_HOME"]) / "weights").write_text("downloaded")
tempfile.TemporaryFile().close()
assert os.environ["WANDB_MODE"] == "disabled"
print(subprocess.run(f"echo new > log.csv && rm {elsewhere}/notes.txt", shell=True).returncode)
"""


def read_tree(directory):
    return {path: path.is_file() and path.read_text() for path in directory.rglob("*")}


def require_isolation(mode, directory, monkeypatch):
    monkeypatch.setattr("nsysan.tuning.isolation.SANDBOX_MODES", [mode])
    try:
        return create_isolation(directory, os.environ, allow_writes=False)
    except UsageError:
        pytest.skip(f"the kernel does not allow the {mode} sandbox")


@pytest.mark.parametrize("mode", SANDBOX_MODES)
def test_writes_succeed_and_reach_no_file(mode, project, tmp_path, monkeypatch):
    elsewhere, cache, scratch = (tmp_path / name for name in ("elsewhere", "cache", "scratch"))
    for directory in (elsewhere, cache, scratch, project / "checkpoints"):
        directory.mkdir()
    for path in ("log.csv", "last.pt", "checkpoints/1.pt", elsewhere / "notes.txt"):
        Path(path).write_text("old")
    monkeypatch.setenv("TORCH_HOME", str(cache))
    before = read_tree(project), read_tree(elsewhere)
    isolation = require_isolation(mode, scratch, monkeypatch)
    config = RunConfig(
        shadow_directory=str(scratch / "shadow") if mode == "landlock" else None,
        writable_directories=isolation.writable_directories,
    )
    command = [*isolation.command_prefix, sys.executable, "-c", WRITING_PROGRAM, str(elsewhere)]
    outcome = run_program(command, config, scratch / "run", isolation.environment, 60, "").outcome
    assert outcome.exit_code == 0, outcome.output
    assert (outcome.output.split()[-1] == "0") == (mode == "overlay")
    assert (read_tree(project), read_tree(elsewhere)) == before
    assert (cache / "weights").read_text() == "downloaded"


def test_a_user_namespace_protects_files_too(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    isolation = require_isolation("overlay", tmp_path / "scratch", monkeypatch)
    unprivileged = ["setpriv", "--bounding-set", "-sys_admin"] if os.geteuid() == 0 else []
    script = "echo new > last.pt && cat last.pt"
    command = [*unprivileged, *isolation.command_prefix, "sh", "-c", script]
    assert subprocess.run(command, capture_output=True).stdout == b"new\n"
    assert list(Path().iterdir()) == []


def test_a_kernel_without_mount_setattr_protects_files_too(tmp_path, monkeypatch):
    for name in ("scratch", "sockets"):
        (tmp_path / name).mkdir()
    isolation = require_isolation("overlay", tmp_path / "scratch", monkeypatch)
    code = (
        f"import sys; sys.path.append({str(Path(isolation.command_prefix[3]).parent)!r})\n"
        "import pathlib, sandbox; sandbox._MOUNT_SETATTR = 9999\n"
        f"directory = pathlib.Path({str(tmp_path / 'sockets')!r})\n"
        "sandbox._SOCKET_DIRECTORY = str(directory)\n"
        "mirror_path = sandbox._OverlayRoot.mirror_path\n"
        "def mirror_with_sockets(root, source):\n"
        "    mirror_path(root, source)\n"
        "    if source.name == 'shm': mirror_path(root, directory)\n"
        "sandbox._OverlayRoot.mirror_path = mirror_with_sockets; sandbox.main()"
    )
    script = "echo new > last.pt && cat last.pt; echo new > $0/file || echo denied"
    command = [sys.executable, "-c", code, *isolation.command_prefix[4:], "sh", "-c", script]
    process = subprocess.run([*command, tmp_path / "sockets"], capture_output=True)
    assert process.stdout == b"new\ndenied\n", process.stderr
    assert [*Path().iterdir(), *(tmp_path / "sockets").iterdir()] == []


def test_without_a_sandbox_tune_refuses(run, monkeypatch):
    monkeypatch.setattr("nsysan.tuning.isolation.SANDBOX_MODES", [])
    run("nsysan", "tune", "--", "touch", "file").assert_fails(2, "--allow-writes")
    assert not Path("file").exists()


def run_trial(command, directory, changes, **options):
    config = RunConfig(is_trial=True, changes=changes, worker_count=2, step_limit=9, **options)
    run = run_program(command, config, directory, os.environ, 300, "")
    assert run.measurements, run.outcome.output
    return run.measurements[0]


def test_changes_take_effect_in_a_plain_loop_and_keep_the_loss(tmp_path):
    command = write_program("""
        from torch.utils.checkpoint import checkpoint
        torch.multiprocessing.set_start_method("fork")
        torch.autograd.set_detect_anomaly(True)  # anomaly
        class Model(nn.Sequential):
            def forward(self, inputs):
                return checkpoint(super().forward, inputs, use_reentrant=False).mean()
        model = Model(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=True)
        for batch in DataLoader(torch.randn(999, 3, 6, 6), 4, True, None, None, 0):
            optimizer.zero_grad()
            output = model(batch)
            output.detach().numpy()
            (output - 3).square().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            torch.cuda.empty_cache()
    """)
    changes = ["debug_mode_off", "keep_memory", "loader_workers", "mixed_precision"]
    changes += ["no_recomputation", "channels_last", "fused_optimizer"]
    baseline = run_trial(command, tmp_path / "baseline", [])
    trial = run_trial(command, tmp_path / "trial", changes, autocast_dtype="float16")
    for name in changes:
        assert CHANGES[name].find_obstacle(baseline.observations) is None, name
        assert not CHANGES[name].is_in_effect(baseline.observations), name
        assert CHANGES[name].is_in_effect(trial.observations), name
    assert baseline.observations.call_sites["debug_mode_off"][0].line == find_line("anomaly")
    assert trial.losses[0][0] == pytest.approx(baseline.losses[0][0], rel=0.01)
    assert trial.losses[-1][0] < 0.8 * trial.losses[0][0]


def test_recomputed_layers_are_not_models_and_an_iterable_dataset_gets_no_workers(tmp_path):
    command = write_program("""
        from torch.utils.checkpoint import checkpoint
        class Model(nn.Sequential):
            def forward(self, inputs):
                return checkpoint(super().forward, inputs, use_reentrant=False).mean()
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(torch.randn(999, 8))
        model = Model(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.autograd.profiler.profile(enabled=False):
            for batch in DataLoader(Stream(), 4):
                loss = model(batch)  # forward
                loss.backward()
                optimizer.step()
    """)
    observations = run_trial(command, tmp_path / "trial", ["mixed_precision"]).observations
    assert [site.line for site in observations.call_sites["forward"]] == [find_line("forward")]
    assert "IterableDataset" in CHANGES["loader_workers"].find_obstacle(observations)


@pytest.mark.parametrize("framework", [None, *FRAMEWORK_PROGRAMS])
@pytest.mark.sweep(2)
def test_precision_and_compilation_take_effect_in_each_framework(framework, tmp_path, monkeypatch):
    if framework:
        command = write_framework_program(framework)
    else:
        command = write_program(TRAINING_LOOP, "while True: step(torch.randn(4, 8))")
    # Inductor's C++ compiler would take a minute.
    Path("sitecustomize.py").write_text(
        "from _nsysan_injected.patching import on_import, wrap_function\n"
        "on_import('torch', lambda torch: wrap_function(torch, 'compile')(\n"
        "    lambda original, model, **options: original(model, backend='eager')))"
    )
    monkeypatch.setenv("PYTHONPATH", ".")
    changes = ["mixed_precision", "compile"]
    trial = run_trial(command, tmp_path / "trial", changes, framework=framework)
    assert [CHANGES[name].is_in_effect(trial.observations) for name in changes] == [True, True]
    assert len(trial.losses) == 9


def test_tune_accepts_workers_and_rejects_harmful_precision(run):
    command = write_program("""
        torch.multiprocessing.set_start_method("fork")
        class Points(torch.utils.data.Dataset):
            def __len__(self): return 45
            def __getitem__(self, index):
                time.sleep(0.04)
                return torch.linspace(0, 1, 32)[:, None] + index / 45
        model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        loader = DataLoader(Points(), None)  # loader
        for points in loader:
            curvature = (model(points + 0.02) - 2 * model(points) + model(points - 0.02)) / 0.02**2
            optimizer.zero_grad()
            (curvature - 1).square().mean().backward()
            optimizer.step()
            torch.save(model.state_dict(), "last.pt")
    """)
    Path("last.pt").write_text("a week of training")
    changes = ["--change", "mixed_precision", "--change", "loader_workers"]
    result = run("nsysan", "tune", *changes, "--format", "json", "--", *command).json
    assert result["trials"][0]["status"] == "results_differ"
    assert result["best"]["changes"] == ["loader_workers"]
    assert result["findings"][0]["location"]["line"] == find_line("loader")
    assert Path("last.pt").read_text() == "a week of training"
    assert list_leftover_processes() == []
