"""Error rates of `nsysan tune` on small CPU programs: python benchmarks/tuning.py [SEED_COUNT].

Each seed tunes one program with a harmless change and a change that does nothing, and one with a
harmful change. Trials are forked from this process, which has already imported PyTorch.
"""

import contextlib
import os
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo

import nsysan

PRELUDE = """
import os, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(int(os.environ["SEED"]))
torch.multiprocessing.set_start_method("fork", force=True)
def build_mlp(inputs, outputs, dropout=0.0, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(inputs, 32), activation(), nn.Dropout(dropout),
        nn.Linear(32, 32), activation(), nn.Linear(32, outputs),
    )
def update(optimizer, loss):
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    torch.cuda.empty_cache()  # It does nothing on a CPU, and so does its removal.
"""
CLASSIFIER = """
class Points(torch.utils.data.Dataset):
    points = torch.randn(2048, 16)
    def __len__(self): return 2048 // 32
    def __getitem__(self, index):
        points = self.points[32 * index : 32 * index + 32]
        return {augmented}, points[:, :4].argmax(1)
model = build_mlp(16, 4, {dropout})
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
while True:
    for inputs, labels in torch.utils.data.DataLoader(Points(), None, shuffle=True):
        update(optimizer, F.cross_entropy(model(inputs), labels))
"""
GAN = """
generator, critic = build_mlp(8, 2), build_mlp(2, 1)
optimizers = [torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in (generator, critic)]
while True:
    real, fake = torch.randn(64, 2) + 2, generator(torch.randn(64, 8))
    real_loss = F.softplus(-critic(real)).mean()
    update(optimizers[1], real_loss + F.softplus(critic(fake.detach())).mean())
    update(optimizers[0], F.softplus(-critic(fake)).mean())
"""
FINITE_DIFFERENCE = """
model = build_mlp(1, 1, activation=nn.Tanh)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
while True:
    x = torch.rand(128, 1)
    curvature = (model(x + 0.02) - 2 * model(x) + model(x - 0.02)) / 0.02**2
    update(optimizer, (curvature - 1).square().mean())
"""
OFFSET_REGRESSION = """
model = build_mlp(4, 1, 0.1)
model[-1].bias.data += 500
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
while True:
    x = torch.randn(64, 4)
    update(optimizer, F.mse_loss(model(x), 500 + x[:, :1]))
"""
OFFSET_INFERENCE = """
model = build_mlp(4, 1)
model[-1].bias.data += 20
with torch.no_grad():
    while True:
        model(torch.randn(64, 4))
"""
AUGMENTED = "points + 0.5 * torch.randn(32, 16)"
HARMLESS = {
    "dropout": (CLASSIFIER.format(augmented="points", dropout=0.3), "mixed_precision"),
    "augmentation": (CLASSIFIER.format(augmented=AUGMENTED, dropout=0), "loader_workers"),
    "both": (CLASSIFIER.format(augmented=AUGMENTED, dropout=0.3), "loader_workers"),
    "GAN": (GAN, "mixed_precision"),
}
HARMFUL = {
    "finite difference": FINITE_DIFFERENCE,
    "offset targets, with dropout": OFFSET_REGRESSION,
    "offset outputs in inference": OFFSET_INFERENCE,
}


class ForkedProgram:
    """Replaces `subprocess.Popen` for `python script.py`, to save the import of PyTorch."""

    def __init__(self, command, env, stdout, **_):
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                os.dup2(stdout.fileno(), 2)
                os.environ.update(env)
                site_directory = env["PYTHONPATH"].split(os.pathsep)[0]
                sys.path.insert(0, site_directory)
                runpy.run_path(f"{site_directory}/sitecustomize.py", run_name="sitecustomize")
                runpy.run_path(command[1], run_name="__main__")
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)

    def poll(self):
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def wait(self):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def tune_program(source, change, seed):
    """Return the status of the first trial of `change`."""
    Path("train.py").write_text(PRELUDE + source)
    os.environ["SEED"] = str(seed)
    trial = nsysan.tune([sys.executable, "train.py"], changes=[change], allow_writes=True).trials[0]
    print(seed, change, trial.status, trial.reason or "", file=sys.stderr)
    return str(trial.status)


def main():
    torch.set_num_threads(1)
    counts = Counter()
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        patch("nscommon.process.subprocess.Popen", ForkedProgram),
    ):
        for seed in range(int(sys.argv[1]) if sys.argv[1:] else 40):
            name, (source, change) = list(HARMLESS.items())[seed % len(HARMLESS)]
            counts["harmless", name, tune_program(source, change, seed)] += 1
            counts["no effect", name, tune_program(source, "keep_memory", seed)] += 1
            name, source = list(HARMFUL.items())[seed % len(HARMFUL)]
            counts["harmful", name, tune_program(source, "mixed_precision", seed)] += 1
    for key, count in sorted(counts.items()):
        print(*key, count, sep="\t")


if __name__ == "__main__":
    main()
