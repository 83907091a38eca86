"""A case that fires each warning and finding of ncuan."""

from itertools import count

import ncuan
import nsysan
from tests.ncuan.builders import (
    DURATION,
    ELAPSED,
    NCU,
    format_details_csv,
    make_cycles_launch,
    make_instruction_metrics,
    make_launch,
    make_misaligned_matmul,
)
from tests.support.builder import NsysTrace

SHORT = {f"{DURATION} [us]": "5.00"}
PASSES = "profiler__replayer_passes [pass]"
FP32 = make_instruction_metrics(fadd=1, fmul=1, ffma=1)
WORK = format_details_csv(make_launch(SHORT | FP32))
BYTES = SHORT | {"dram__bytes.sum [byte]": 1000}
UNLOCKED = "==WARNING== Note: Running with unmodified GPU clocks.\n"
WARM = "==WARNING== Note: Running with uncontrolled GPU caches.\n"
SLOW_CLOCK = {"device__attribute_clock_rate": 1_590_000, "sm__cycles_elapsed.avg.per_second": 585e6}
_numbers = count()


def load_csv(directory, text):
    path = directory / f"counters{next(_numbers)}.csv"
    path.write_text(text)
    return ncuan.load(path)


def make_case(analyze, *texts, **options):
    return lambda directory: analyze(*(load_csv(directory, text) for text in texts), **options)


def make_fixture_case(analyze, name, **options):
    return lambda directory: analyze(ncuan.load(NCU / name), **options)


def format_gpu_csv(name):
    return f"Kernel Name,Device Name,{ELAPSED}\nwork,{name},5\n"


def format_clock_csv(hz):
    return format_details_csv(make_launch(SHORT | {"sm__cycles_elapsed.avg.per_second": hz}))


def format_tensor_csv(source):
    return format_details_csv(
        make_launch(SHORT | FP32 | {f"sm__ops_path_tensor_src_{source}.sum": 9})
    )


def analyze_mean_durations(directory):
    counted = load_csv(directory, format_details_csv(make_launch(FP32), make_launch(FP32, grid=2)))
    plain = load_csv(directory, f"Kernel Name,{DURATION} [us]\nwork(float *),5\n")
    return ncuan.throughput(counted, durations=plain)


def load_flushed_report(directory):
    from tests import resources

    resources.require_package("ncu_report")
    return ncuan.metrics(ncuan.load(NCU / "flops.ncu-rep"))


def make_diagnosis_case(name, kernel):
    return make_fixture_case(ncuan.diagnose, f"{name}.raw.csv.xz", kernel=kernel)


def diagnose_debug_build(directory):
    from tests import resources

    resources.require_package("ncu_report")
    return ncuan.diagnose(NCU / "ladders/debug_default.ncu-rep.xz", kernel="sum5")


def match_bare_name(directory):
    trace = NsysTrace(directory)
    trace.add_kernel(0, 100, "void work<float>(T1 *)")
    return nsysan.throughput(trace.load(), load_csv(directory, WORK))


CASES = {
    "matched_by_bare_name": match_bare_name,
    "compiler_fp16": make_fixture_case(ncuan.throughput, "kernels.raw.csv.xz", kernel="blend<1>"),
    "atomic_contention": make_diagnosis_case("kernels", "total<0>"),
    "bank_conflicts": make_diagnosis_case("kernels", "lookup<0>"),
    "debug_build": diagnose_debug_build,
    "misaligned_shape": make_case(ncuan.diagnose, format_details_csv(make_misaligned_matmul())),
    "divergence": make_diagnosis_case("kernels", "branch<0>"),
    "fp64_conversion": make_diagnosis_case("kernels", "blend<0>"),
    "local_memory": make_diagnosis_case("kernels", "window<0>"),
    "low_occupancy": make_diagnosis_case("kernels", "scale<0>"),
    "small_blocks": make_diagnosis_case("tuning", "doubled<32>"),
    "small_grid": make_diagnosis_case("kernels", "sweep<0>"),
    "tail_wave": make_diagnosis_case("kernels", "waves<0>"),
    "uncoalesced_access": make_diagnosis_case("kernels", "gather<0>"),
    "uneven_blocks": make_diagnosis_case("tuning", "ragged<0>"),
    "above_peak": make_case(
        ncuan.throughput, format_details_csv(make_launch(BYTES)), peak_bandwidth="1MB/s"
    ),
    "caches_flushed": load_flushed_report,
    "caches_not_flushed": make_case(
        ncuan.metrics, WARM + format_details_csv(make_launch(SHORT | {PASSES: 2}))
    ),
    "clocks_locked": make_case(ncuan.metrics, format_details_csv(make_launch(SLOW_CLOCK))),
    "clocks_unlocked": make_case(ncuan.metrics, UNLOCKED + WORK),
    "different_devices": make_case(ncuan.compare, format_gpu_csv("A100"), format_gpu_csv("H100")),
    "different_collection": make_case(
        ncuan.compare, format_clock_csv(585e6), format_clock_csv(1590e6)
    ),
    "different_shapes": make_case(
        ncuan.compare,
        format_details_csv(make_cycles_launch(5, 1)),
        format_details_csv(make_cycles_launch(5, 1, grid=2)),
    ),
    "failed_launch": make_case(ncuan.metrics, "==ERROR== LaunchFailed\n" + WORK),
    "given_for_several": make_case(
        ncuan.throughput,
        format_details_csv(make_launch(SHORT), make_launch(SHORT, grid=2)),
        flops=1,
    ),
    "given_unused": make_case(ncuan.throughput, WORK, flops=1),
    "incomplete_count": make_case(
        ncuan.throughput, format_details_csv(make_launch(BYTES | make_instruction_metrics(ffma=1)))
    ),
    "instrumented_duration": make_case(ncuan.metrics, f"flop_count_sp,{DURATION} [us]\n5,5\n"),
    "integer_tensor_work": make_case(ncuan.throughput, format_tensor_csv("int8")),
    "long_kernel": make_case(
        ncuan.metrics, format_details_csv(make_launch({f"{DURATION} [ms]": "87.00"}))
    ),
    "mean_durations": analyze_mean_durations,
    "missing_values": make_case(
        ncuan.overhead, format_details_csv(make_cycles_launch(5, 1), make_cycles_launch(5, "n/a"))
    ),
    "multi_pass": make_case(ncuan.metrics, format_details_csv(make_launch(SHORT | {PASSES: 9}))),
    "negative_overhead": make_case(ncuan.overhead, format_details_csv(make_cycles_launch(5, 9))),
    "no_duration": make_case(ncuan.throughput, format_details_csv(make_launch(FP32))),
    "over_100_percent": make_case(
        ncuan.metrics, format_details_csv(make_launch({"lts__t_sector_hit_rate.pct [%]": 130}))
    ),
    "serialized": make_case(
        ncuan.metrics, format_details_csv(make_launch(SHORT), make_launch(SHORT, stream=13))
    ),
    "summary_only": make_case(ncuan.overhead, "Invocations,elapsed.max,active.max\n3,5,1\n"),
    "tensor_not_measured": make_case(ncuan.throughput, WORK),
    "tensor_partly_measured": make_case(ncuan.throughput, format_tensor_csv("fp16")),
    "total_row": make_case(ncuan.metrics, f"K,{ELAPSED}\n4,5\n8,6\nTotal,11\n"),
    "truncated": make_case(
        ncuan.metrics,
        format_details_csv(make_cycles_launch(5, 1), make_launch({f"{ELAPSED} [cycle]": 5})),
    ),
    "unit_assumed": make_case(ncuan.metrics, f"K,{DURATION}\n4,2410\n"),
    "unknown_metric": make_fixture_case(ncuan.metrics, "misspelt.csv"),
    "unmatched_kernels": make_case(
        ncuan.compare,
        format_details_csv(make_cycles_launch(5, 1), make_cycles_launch(5, 1, name="b()")),
        format_details_csv(make_cycles_launch(5, 1)),
    ),
    "bound_compute": make_fixture_case(ncuan.throughput, "known_work.throughput.csv", launch=[0]),
    "bound_launch": make_fixture_case(ncuan.throughput, "known_work.throughput.csv", launch=[5]),
    "bound_memory": make_fixture_case(ncuan.throughput, "known_work.throughput.csv", launch=[3]),
    "bound_neither": make_fixture_case(
        ncuan.throughput, "known_work.throughput.csv", launch=[3], peak_bandwidth="100TB/s"
    ),
    "short_kernel": make_case(
        ncuan.overhead, format_details_csv(make_cycles_launch(5000, 1000, 2500))
    ),
    "spikes": make_case(
        ncuan.overhead,
        format_details_csv(*[make_cycles_launch(5000, 4000)] * 6, make_cycles_launch(9000, 4000)),
    ),
}
