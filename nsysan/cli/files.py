"""The commands that write or delete files."""

from enum import StrEnum
from typing import Annotated

import typer

import nsysan
from nscommon.command import FormatOption, OutputFormat, run_and_render, write_stdout
from nscommon.progress import show_progress
from nscommon.render.escape import escape_control_characters
from nscommon.units import format_quantity
from nsysan.cli.options import (
    DeviceOption,
    ProfileArgument,
    ProfilesArgument,
    StepOption,
    WindowOption,
)


class FileFormat(StrEnum):
    PARQUET = "parquet"
    CSV = "csv"


def run_samples(
    directory: Annotated[
        str, typer.Argument(metavar="[DIRECTORY]", help="Where to put them.")
    ] = ".",
) -> None:
    """Copy two sample profiles here, to try the other commands on."""
    write_stdout(
        "".join(f"{escape_control_characters(str(path))}\n" for path in nsysan.samples(directory))
    )


def run_timeline(
    profiles: ProfilesArgument,
    output: Annotated[
        str,
        typer.Option(
            "-o", "--output", metavar="FILE", help="The JSON to write, gzipped if it ends in .gz."
        ),
    ],
    step: StepOption = None,
    window: WindowOption = "session",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
) -> None:
    """Write a profile, or all ranks of a job, as a timeline for Perfetto."""
    run_and_render(
        lambda: nsysan.timeline(profiles, output, window, device, step=step),
        profiles,
        output_format,
        None,
    )


def run_export(
    profile: ProfileArgument,
    directory: Annotated[
        str, typer.Option("-o", "--output", metavar="DIR", help="The directory to write.")
    ],
    file_format: Annotated[
        FileFormat, typer.Option("--format", help="The files' format.")
    ] = FileFormat.PARQUET,
) -> None:
    """Write the profile's frames as Parquet or CSV."""
    with show_progress():
        written = nsysan.export(nsysan.load(profile), directory, file_format.value)
    write_stdout("".join(f"{escape_control_characters(str(path))}\n" for path in written))


def run_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete all cached data.")] = False,
) -> None:
    """Show the cache's location and size."""
    from nsysan.cache import directory

    if (root := directory.get_cache_root()) is None:
        write_stdout(f"The cache is off, because {directory.DIRECTORY_VARIABLE} is off.\n")
        return
    limit = format_quantity(directory.get_limit_bytes(), "B")
    if clear:
        directory.remove_entries(directory.list_entries())
    exports, tables = (
        format_quantity(sum(entry.size for entry in directory.list_entries(part)), "B")
        for part in directory.ENTRY_NAME_PATTERNS
    )
    write_stdout(
        f"{escape_control_characters(str(root))} holds {exports} of exports "
        f"and {tables} of "
        "tables. "
        f"Its limit is {limit}.\n"
    )
