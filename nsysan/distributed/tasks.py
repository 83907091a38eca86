"""One task per profile, on local processes or on a Dask cluster."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path

from nscommon.errors import ProfileError, UnreadableInput, UsageError
from nscommon.io.files import format_path
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nsysan.importers import load


def run_in_processes[T](
    task: Callable[[str], T], paths: Sequence[str], jobs: int
) -> Iterator[tuple[int, T]]:
    """Yield each path's index and result as it completes; omit those whose worker died."""
    # The standard library's pool loses every task with one worker. Pebble's replaces the worker.
    from pebble import ProcessPool

    with tempfile.TemporaryDirectory(prefix="nsysan-") as scratch:
        pool = ProcessPool(
            max_workers=min(jobs, len(paths)),
            initializer=_start_worker,
            initargs=[scratch],
            context=multiprocessing.get_context("spawn"),
        )
        try:
            futures: dict[Future[T], int] = {
                pool.schedule(task, [path]): number for number, path in enumerate(paths)
            }
            for future in as_completed(futures):
                if not future.exception():
                    yield futures[future], future.result()
        finally:
            pool.stop()  # type: ignore[no-untyped-call]
            pool.join()


def _start_worker(scratch: str) -> None:
    """Initialize a worker process: ignore SIGINT, and use `scratch` for temporary files."""
    # The parent handles Ctrl-C, and removes the scratch files that a killed worker leaves.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tempfile.tempdir = scratch


WORKER_TIMEOUT_S = 60.0
"""How long a cluster may have no worker before the remaining profiles are abandoned."""
_CONNECT_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.2


def run_on_cluster[T](
    task: Callable[[str], T], paths: Sequence[str], address: str
) -> Iterator[tuple[int, T]]:
    """Yield each path's index and result from a Dask cluster as it completes; omit lost ones.

    The workers must see the files at the same paths.
    """
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(
            "--scheduler", "needs Dask", "Install nsysan with its extra [cluster]."
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            address, "no Dask scheduler answers there", "Start one with: dask scheduler"
        ) from error
    with client:
        # Dask itself runs a task again when its worker is lost.
        waiting = dict(enumerate(client.map(task, paths, pure=False, key="nsysan-rank")))
        deadline = time.monotonic() + WORKER_TIMEOUT_S
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_S)
            for number in [n for n, future in waiting.items() if future.done()]:
                try:
                    yield number, waiting[number].result(timeout=_CONNECT_TIMEOUT_S)
                except TimeoutError:  # Its worker left with the result, so it is being redone.
                    continue
                except (Exception, CancelledError):
                    pass  # It keeps killing workers, or they cannot import nsysan.
                del waiting[number]
            with suppress(OSError):
                if client.status == "running" and client.nthreads():
                    deadline = time.monotonic() + WORKER_TIMEOUT_S


_MAX_DEFAULT_JOBS = 8
"""Each job can take a gigabyte or more."""


def map_profiles[T](
    task: Callable[[Profile], T],
    paths: Sequence[str],
    scheduler: str | None = None,
    jobs: int | None = None,
) -> list[T | ProfileError]:
    """Return the result of `task` for each path in order, or the error that it raised.

    The task and its result are sent between processes, so both must be picklable and small.
    """
    if jobs is not None and jobs < 0:
        raise UsageError("jobs", f"must be >= 1; got {jobs}", "Give 1 or more.")
    on_path = partial(_load_and_run, task, Path.cwd())
    if len(paths) == 1 and not scheduler:
        return [task(load(paths[0]))]
    jobs = jobs or min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS)
    finished = (
        run_on_cluster(on_path, paths, scheduler)
        if scheduler
        else run_in_processes(on_path, paths, jobs)
    )
    outcomes: dict[int, T | ProfileError] = {}
    for number, outcome in finished:
        outcomes[number] = outcome
        report_progress(f"Analysed {len(outcomes):,} of {len(paths):,} profiles")
    return [
        outcomes.get(number, _create_lost_worker_error(path)) for number, path in enumerate(paths)
    ]


def _load_and_run[T](task: Callable[[Profile], T], directory: Path, path: str) -> T | ProfileError:
    """Run `task` on the profile at `path`; return any exception as a ProfileError."""
    try:
        profile = load(directory / path)
        profile.path = format_path(path)
        return task(profile)
    except ProfileError as error:
        return error
    except Exception as error:  # Whatever goes wrong with one profile must not lose the others.
        return UnreadableInput(
            path, f"could not be analysed ({type(error).__name__})", "Run nsysan on it alone."
        )


def _create_lost_worker_error(path: str) -> UnreadableInput:
    return UnreadableInput(
        path,
        "its worker was lost, or ran out of memory",
        "Run it again, with fewer --jobs or more memory.",
    )
