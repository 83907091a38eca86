"""Arguments and options that several commands share."""

from typing import Annotated

import typer

from nscommon.privacy import restore_database_argument
from nsysan.importers.loader import prefetch_profile

_COMMANDS_WITHOUT_LAUNCHES = ("utilization", "summary")


def _prefetch_argument(context: typer.Context, value: str | list[str]) -> str | list[str]:
    """Start reading a single profile now, so that reading overlaps the import of pandas."""
    paths = [value] if isinstance(value, str) else value
    if len(paths or ()) == 1:
        prefetch_profile(
            paths[0], with_launches=context.info_name not in _COMMANDS_WITHOUT_LAUNCHES
        )
    return value


ProfileArgument = Annotated[
    str,
    typer.Argument(
        metavar="PROFILE",
        callback=_prefetch_argument,
        help="An nsys export or report, a PyTorch trace, an nvprof database, or a printed trace.",
    ),
]
WindowOption = Annotated[
    str,
    typer.Option(
        "--window",
        metavar="WINDOW",
        help="api, session, gpu, steady, step:N, nvtx:PATTERN, or START:END such as 1.5s:2s.",
    ),
]
StepOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATTERN",
        help="The range that is one step, or kernel:GLOB for a kernel that runs once per step. "
        "[default: detected]",
    ),
]
UntracedStepOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="The mean step as timed without a profiler, such as 26.6ms."),
]
DeviceOption = Annotated[int | None, typer.Option(metavar="N", help="Only this physical GPU.")]
ProfilesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="PROFILE...",
        callback=_prefetch_argument,
        help="One profile; or one per rank, as files, a directory or a glob.",
    ),
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Analyze the ranks on this Dask cluster.")
]
JobsOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="Local processes for many ranks. [default: one per core, up to 8]"
    ),
]
CountersOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Nsight Compute counters from a separate, short run."),
]
DatabaseOption = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        callback=restore_database_argument,
        help="An SQLite file, or postgresql://USER@HOST/DATABASE. "
        "[default: NSYSAN_HISTORY, else .nsysan-history.sqlite in the project's directory]",
    ),
]
HistoryOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Take the earlier runs, and their noise, from this history."),
]
