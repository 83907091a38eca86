"""Warnings about how counter collection affects the kernels."""

import pytest

import ncuan
from ncuan.model.collection import find_collection_warnings
from tests.ncuan.builders import (
    DURATION,
    find_warning,
    format_details_csv,
    get_warning_codes,
    make_cycles_launch,
    make_instruction_metrics,
    make_launch,
)

PASSES = "profiler__replayer_passes [pass]"
SHORT = {f"{DURATION} [us]": "5.00"}
RATED = {"device__attribute_clock_rate": 1_590_000}
CLOCK = "sm__cycles_elapsed.avg.per_second [Mhz]"
UNLOCKED = "==WARNING== Note: Running with unmodified GPU clocks.\n"
WARM = "==WARNING== Note: Running with uncontrolled GPU caches.\n"
CASES = [
    (format_details_csv(make_launch(SHORT | {PASSES: 1})), []),
    (format_details_csv(make_launch(SHORT | {PASSES: 9})), ["multi_pass"]),
    (format_details_csv(make_launch(SHORT | make_instruction_metrics(ffma=1))), ["multi_pass"]),
    (UNLOCKED + format_details_csv(make_launch(SHORT)), ["clocks_unlocked"]),
    (format_details_csv(make_launch(RATED | {CLOCK: "585.00"})), ["clocks_locked"]),
    (format_details_csv(make_launch(RATED | {CLOCK: "1560.00"})), []),
    (WARM + format_details_csv(make_launch(SHORT | {PASSES: 1})), []),
    (
        WARM + format_details_csv(make_launch(SHORT | {PASSES: 2})),
        ["multi_pass", "caches_not_flushed"],
    ),
    (format_details_csv(make_launch(SHORT), make_launch(SHORT, stream=13)), ["serialized"]),
    (format_details_csv(make_launch({f"{DURATION} [ms]": "87.00"})), ["long_kernel"]),
    (
        format_details_csv(make_cycles_launch("(!) nan", "(!) nan"), make_cycles_launch(5, 1)),
        ["failed_launch"],
    ),
    ("==ERROR== LaunchFailed\n" + format_details_csv(make_launch(SHORT)), ["failed_launch"]),
]


@pytest.mark.parametrize(("text", "expected"), CASES, ids=range(len(CASES)))
def test_each_condition_gives_its_warning_with_a_command(read, text, expected):
    result = find_collection_warnings(read(text))
    assert [each.code for each in result] == expected
    assert all(" --" in each.next_step for each in result)


def test_a_hit_rate_over_100_percent_is_kept_with_a_warning(read):
    result = ncuan.metrics(
        read(
            format_details_csv(make_launch({"lts__t_sector_hit_rate.pct [%]": "130.00", PASSES: 4}))
        )
    )
    assert result.to_dict()["launches"][0]["metrics"]["lts__t_sector_hit_rate.pct"] == 130
    assert "130.0%" in find_warning(result, "over_100_percent").message


@pytest.mark.slow
def test_sass_metrics_leave_the_duration_trusted(read):
    result = ncuan.throughput(
        read(
            format_details_csv(
                make_launch(SHORT | make_instruction_metrics(fadd=1, fmul=1, ffma=1))
            )
        )
    )
    assert "duration is valid" in find_warning(result, "multi_pass").message
    assert "instrumented_duration" not in get_warning_codes(result)


def test_unrecorded_collection_settings_are_unknown(read):
    [how] = ncuan.metrics(read(format_details_csv(make_launch(SHORT)))).to_dict()["collection"]
    assert [how[key] for key in ("clock_control", "cache_control", "replay_mode")] == [
        "unknown"
    ] * 3
    assert how["passes"] is None


@pytest.mark.slow
def test_a_warning_about_one_of_two_files_names_it(read):
    plain, unlocked = (
        read(format_details_csv(make_cycles_launch(5, 1))),
        read(UNLOCKED + format_details_csv(make_cycles_launch(5, 1))),
    )
    message = find_warning(ncuan.overhead(plain, unlocked), "clocks_unlocked").message
    assert message.startswith(f"{unlocked.name}: ")
