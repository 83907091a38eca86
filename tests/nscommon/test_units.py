import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nscommon.errors import UsageError
from nscommon.io.numbers import parse_number
from nscommon.kernels.names import shorten_name
from nscommon.kernels.signature import extract_function_name
from nscommon.units import format_quantity, format_share, format_time, parse_time


@pytest.mark.parametrize(
    ("text", "time_ns"),
    [
        ("21us", 21_000),
        ("21 µs", 21_000),
        ("1.5s", 1_500_000_000),
        ("0", 0),
        ("1e-3ms", 1000),
        ("1.000000001s", 1_000_000_001),
    ],
)
def test_times_are_read_exactly(text, time_ns):
    assert parse_time(text, "--measured") == time_ns


@pytest.mark.parametrize("text", ["21", "us", "1,5s", "nan s", "1e99s", "3 parsecs"])
def test_an_ambiguous_time_is_rejected(text):
    with pytest.raises(UsageError, match="--measured"):
        parse_time(text, "--measured")


@given(st.integers(0, 10**12))
def test_a_formatted_time_is_accurate_to_its_last_digit(time_ns):
    assert parse_time(format_time(time_ns).replace(",", ""), "") == pytest.approx(
        time_ns, rel=0.005
    )


def test_formatting_at_rounding_boundaries():
    assert [format_share(share) for share in (0, 1e-9, 0.99999, 1)] == [
        "0%",
        "<0.1%",
        ">99.9%",
        "100%",
    ]
    assert [format_time(time_ns) for time_ns in (999, 999_600, math.nan)] == [
        "999 ns",
        "1.00 ms",
        "–",
    ]
    assert format_quantity(16_777_216 / 0.008054, "B/s") == "2.083 GB/s"


@given(st.integers(0, 10**12), st.sampled_from([",.", ".,", "\u202f,", "’."]))
def test_numbers_are_read_under_any_grouping(hundredths, marks):
    text = f"{hundredths / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_number(text, marks[1]) == hundredths / 100


@pytest.mark.parametrize(
    ("name", "bare"),
    [
        ("void at::native::(anonymous namespace)::fill<int, f(x)::[lambda()]>(T1)", "fill"),
        ("std::enable_if<!T7, void>::type internal::gemvx::kernel<int>(T)", "kernel"),
        ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x64_nn"),
        ("void cut_short<float, (in", "cut_short"),
    ],
)
def test_the_bare_name_is_the_function_name(name, bare):
    assert extract_function_name(name) == bare


@pytest.mark.slow
@given(st.text(max_size=300))
def test_any_name_can_be_shortened(name):
    assert len(shorten_name(name, 40)) <= 40
    assert extract_function_name(name) or not name
