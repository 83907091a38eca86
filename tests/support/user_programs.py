"""Small PyTorch programs for `record` and `tune`, and checks on the processes that they leave."""

import importlib.util
import sys
from pathlib import Path
from textwrap import dedent

import psutil

from tests.resources import skip_or_fail

PRELUDE = """\
import os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader
mark = torch.profiler.record_function
"""
TRAINING_LOOP = """
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))  # model
    optimizer = torch.optim.SGD(model.parameters(), 0.05)  # optimizer
    def step(inputs):
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()  # forward
        optimizer.step()
"""


def write_program(*parts, packages=()):
    """Write `train.py` to the working directory, and return the command that runs it."""
    for name in ("torch", *packages):
        if importlib.util.find_spec(name) is None:
            skip_or_fail(f"needs the Python package {name}")
    Path("train.py").write_text(PRELUDE + "".join(map(dedent, parts)))
    return [sys.executable, "train.py"]


def find_line(comment):
    """Return the number of the line of `train.py` that ends in `# comment`."""
    lines = Path("train.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))


def list_leftover_processes():
    """Return the command lines of other live processes in the working directory."""
    return [
        process.info["cmdline"]
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(Path.cwd()) and "NSYSAN_PROCESS_MARKER" in process.environ()
    ]


def write_mock_tool(name, body):
    """Write an executable Python script, whose `arguments` are its command line."""
    path = Path(name).absolute()
    path.write_text(f"#!{sys.executable}\nimport sys\narguments = sys.argv[1:]\n{dedent(body)}")
    path.chmod(0o755)
    return str(path)


FRAMEWORK_PROGRAMS = {
    "trainer": """
        import transformers
        class Model(nn.Linear):
            def forward(self, inputs, labels):
                with mark("batch"):
                    return {"loss": (super().forward(inputs) - labels).square().mean()}
        model = Model(8, 1)  # model
        rows = [{"inputs": row, "labels": row[:1]} for row in torch.randn(9999, 8)]
        arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[])  # framework
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(8, 1)
            def training_step(self, batch):
                with mark("batch"):
                    return (self.layer(batch) - batch[:, :1]).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        model = Model()  # model
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=9, logger=False)  # framework
        trainer.fit(model, DataLoader(torch.randn(9999, 8), 8))
    """,
    "accelerate": """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True)  # framework
        model = nn.Linear(8, 1)  # model
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.Adam(model.parameters()), DataLoader(torch.randn(99999, 8), 8)
        )
        for batch in loader:
            with mark("batch"):
                accelerator.backward((model(batch) - batch[:, :1]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    """,
}


def write_framework_program(framework):
    packages = ["transformers", "accelerate"] if framework == "trainer" else [framework]
    return write_program(FRAMEWORK_PROGRAMS[framework], packages=packages)
