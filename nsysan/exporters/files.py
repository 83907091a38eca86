"""Writes a profile's frames, or the sample profiles, to a directory."""

from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path
from typing import Literal

import pandas as pd

from nscommon.errors import UsageError
from nscommon.output import StrPath, check_output_path, write_atomically
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.render.data import escape_formulas
from nscommon.schema import SCHEMA


def export(
    profile: Profile, folder: StrPath, file_format: Literal["parquet", "csv"] = "parquet"
) -> list[Path]:
    """Write every frame, empty ones too, as `NAME.parquet` or `NAME.csv`: all of them or none."""
    if file_format not in ("parquet", "csv"):
        raise UsageError("format", f"{file_format!r} is not known", "Choose parquet or csv.")
    root = Path(folder)
    is_new_directory = not root.exists()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            str(folder), f"cannot be created as a directory ({error.strerror})", "Choose another."
        ) from error
    targets = {name: root / f"{name}.{file_format}" for name in SCHEMA}
    try:
        for name, target in targets.items():
            check_output_path(target, [profile.path])
            _check_replaceable(target, list(SCHEMA[name]))
        with ExitStack() as outputs:
            for name, target in targets.items():
                frame = profile.frame(name)
                report_progress(f"Writing {target.name}")
                with outputs.enter_context(write_atomically(target)).open("wb") as stream:
                    if file_format == "parquet":
                        frame.to_parquet(stream, index=False)
                    else:
                        escape_formulas(frame).to_csv(stream, index=False, lineterminator="\n")
    except BaseException:
        if is_new_directory:
            with suppress(OSError):
                root.rmdir()
        raise
    return list(targets.values())


def _check_replaceable(target: Path, columns: list[str]) -> None:
    """Raise UsageError unless `target` is absent or has the columns of an export of this frame."""
    if not target.exists():
        return
    from pyarrow.parquet import read_schema

    existing: list[str] = []
    if target.is_file():
        with suppress(OSError, ValueError), target.open("rb") as stream:
            is_csv = target.suffix == ".csv"
            existing = (
                list(pd.read_csv(stream, nrows=0).columns) if is_csv else read_schema(stream).names
            )
    # An earlier release's export has the same order, without the few columns added since.
    if existing != [column for column in columns if column in existing] or 2 * len(existing) <= len(
        columns
    ):
        raise UsageError(
            str(target),
            "was not written by nsysan export, so it is not overwritten",
            "Choose another directory, or move the file.",
        )


_SAMPLE_NAMES = ("fp32.sqlite.xz", "tf32.sqlite.xz")


def samples(folder: StrPath = ".") -> list[Path]:
    """Copy two profiles of a training loop, before and after a fix, into the directory `folder`."""
    contents = {
        Path(folder, name): (files("nsysan") / "examples" / name).read_bytes()
        for name in _SAMPLE_NAMES
    }
    for target, content in contents.items():
        if target.exists() and not (target.is_file() and target.read_bytes() == content):
            raise UsageError(
                str(target),
                "is not the sample, so it is not overwritten",
                "Name another directory.",
            )
    Path(folder).mkdir(parents=True, exist_ok=True)
    for target, content in contents.items():
        with write_atomically(target) as scratch:
            scratch.write_bytes(content)
    return list(contents)
