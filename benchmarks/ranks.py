"""`ranks` and `what-if` on simulated jobs: how their time grows, and how often they are right.

    python benchmarks/ranks.py [--ranks 100 256 1024] [--dask]
    python benchmarks/ranks.py --accuracy 100

The jobs are those of the tests, so run it from a checkout.
"""

import argparse
import pickle
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import nsysan
from nsysan.analyses.ranks.reading import RankReadOptions, measure_rank
from nsysan.distributed.rank_graph import RankGraphRequest
from nsysan.optimizations.across_ranks import collect_rank_proposals
from tests.support.builder import MS, US
from tests.support.parallel_job import JobSimulator, generate_change
from tests.support.simulated_job import (
    JobPlan,
    JobSimulation,
    analyze_ranks,
    delay_rank,
    generate_plan,
    patch_process_pool,
)

LATE_RANK = 77


def simulate_large_job(ranks: int) -> JobSimulation:
    """Groups of four inside a data-parallel job, with no recorded communicators.

    Every eight ranks have a clock of their own, up to five seconds off.
    """
    errors = np.random.default_rng(0).integers(-5_000 * MS, 5_000 * MS, ranks)
    plan = JobPlan(ranks, 4, steps=20, layers=4, noise=0.02, end_noise_ns=5 * US)
    plan.clock_error_ns = {rank: int(errors[rank // 8]) for rank in range(ranks)}
    return JobSimulation(replace(plan, host_delay=delay_rank(LATE_RANK, 8 * MS)))


def get_cpu_seconds() -> tuple[float, float]:
    """Of this process, and of the workers that have ended."""
    parent, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return parent.ru_utime + parent.ru_stime, workers.ru_utime + workers.ru_stime


def measure_scaling(ranks: int, directory: Path, on_dask: bool) -> None:
    truth = simulate_large_job(ranks)
    paths = truth.write(directory)
    returned = len(
        pickle.dumps(
            measure_rank(
                nsysan.load(paths[0]),
                RankReadOptions(),
                RankGraphRequest(ranks, collect_rank_proposals),
            )
        )
    )
    before, began = get_cpu_seconds(), time.perf_counter()
    result = nsysan.ranks(directory, jobs=2)
    page = result.to_html()
    combining, workers = np.subtract(get_cpu_seconds(), before)
    straggler = result.late_rank
    print(
        f"{ranks} ranks: {time.perf_counter() - began:.0f} s; CPU {workers:.1f} s in workers and "
        f"{combining:.1f} s to combine, {1000 * (combining + workers) / ranks:.0f} ms a rank; "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB at most so far; "
        f"a worker returns {returned / 1000:.0f} kB; the page has {len(page.encode()) / 1000:.0f} "
        f"kB; {len(result.collectives)} of {truth.collectives} collectives matched; "
        f"rank {straggler.rank} is {straggler.late_ns_per_step / MS:.2f} ms late "
        f"in {straggler.range}",
        flush=True,
    )
    before = get_cpu_seconds()
    changed = nsysan.what_if(directory, rank=LATE_RANK, ranges={"load_batch": 1 / 9}, jobs=2)
    changed.to_html()
    joining, reading = np.subtract(get_cpu_seconds(), before)
    fixed = JobSimulation(replace(truth.plan, host_delay=None))
    print(
        f"  what-if: CPU {reading:.1f} s in workers and {joining:.1f} s to join, "
        f"{(reading + joining) / (combining + workers):.2f} times that of ranks; "
        f"{len(changed.job.ranks)} ranks replayed; predicted {changed.after_step_ns / MS:.2f} ms, "
        f"simulated {fixed.step_ns / MS:.2f} ms",
        flush=True,
    )
    if on_dask:
        from distributed import LocalCluster

        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with LocalCluster(n_workers=2, **options) as cluster:
            began = time.perf_counter()
            remote = nsysan.ranks(directory, scheduler=cluster.scheduler_address)
        same = remote.to_dict() == result.to_dict() and remote.to_html() == page
        print(f"  on Dask: {time.perf_counter() - began:.0f} s; JSON and page equal: {same}")


def measure_straggler_accuracy(jobs: int, first_seed: int) -> None:
    right = explained = invented = 0
    errors = []
    for seed in range(first_seed, first_seed + jobs):
        for with_late_rank in (True, False):
            plan, planted = generate_plan(seed, with_late_rank=with_late_rank)
            with tempfile.TemporaryDirectory() as directory:
                result = analyze_ranks(JobSimulation(plan).write(Path(directory)))
            straggler = result.late_rank
            if (straggler and straggler.rank) != planted:
                print(f"seed {seed}: rank {planted} was planted, and {straggler} found", flush=True)
            if planted is None:
                invented += straggler is not None
            elif straggler and straggler.rank == planted:
                right += 1
                explained += straggler.reason == ("host" if plan.host_delay else "slow_gpu")
                fixed = JobSimulation(replace(plan, host_delay=None, slowdown={}))
                finding = next(
                    candidate for candidate in result.findings if candidate.code == "late_rank"
                )
                errors.append(abs(finding.predicted_step_ns / fixed.step_ns - 1))
    print(f"right in {right} of {jobs}, with the right reason in {explained}")
    print(f"invented in {invented} of {jobs}")
    median, high, worst = np.quantile(errors, [0.5, 0.95, 1])
    print(f"predicted step off by: median {median:.1%}, 95th {high:.1%}, worst {worst:.1%}")


def measure_what_if_accuracy(jobs: int, first_seed: int) -> None:
    errors = []
    for seed in range(first_seed, first_seed + jobs):
        shape, change, step_ns = generate_change(seed)
        with tempfile.TemporaryDirectory() as directory, patch_process_pool():
            result = nsysan.what_if(JobSimulator(shape).write(Path(directory)), **change)
        errors.append(abs(result.after_step_ns / step_ns - 1))
    print(f"what-if off by: median {np.median(errors):.2%}, worst {max(errors):.2%}", end=" ")
    print(f"(seed {first_seed + np.argmax(errors)})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[100, 256, 1024])
    parser.add_argument("--dask", action="store_true", help="repeat the largest job on Dask")
    parser.add_argument("--accuracy", type=int, metavar="JOBS")
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.accuracy:
        measure_what_if_accuracy(arguments.accuracy, arguments.seed)
        measure_straggler_accuracy(arguments.accuracy, arguments.seed)
        return
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as directory:
            measure_scaling(
                ranks, Path(directory), arguments.dask and ranks == max(arguments.ranks)
            )


if __name__ == "__main__":
    main()
