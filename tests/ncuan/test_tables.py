"""Delimited files: ncu's pages, the GUI's export, and handwritten tables."""

import csv
import gzip
import io
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ncuan
from tests.ncuan.builders import (
    ACTIVE,
    DURATION,
    ELAPSED,
    NCU,
    format_csv,
    format_details_csv,
    get_metric_values,
    get_warning_codes,
    make_cycles_launch,
    make_launch,
)
from tests.sweeps import select_size

HEADER = ["K", f"{ELAPSED} [cycle]", f"{ACTIVE} [cycle]", f"{DURATION} [us]"]
ROWS = [["4", "57411", "56039", "52.5"], ["16384", "3484585", "3477970", "3161.25"]]
EXPECTED = {
    (0, ELAPSED): 57411,
    (0, ACTIVE): 56039,
    (0, DURATION): 52_500,
    (1, ELAPSED): 3484585,
    (1, ACTIVE): 3477970,
    (1, DURATION): 3_161_250,
}
CLEAN = format_csv([HEADER, *ROWS])
GERMAN = [["4", "57.411", "56.039", "52,5"], ["16.384", "3.484.585", "3.477.970", "3.161,25"]]
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no last line break": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": format_csv([HEADER, *GERMAN], delimiter=";"),
    "quoted decimal commas": format_csv([HEADER, *GERMAN]),
    "title rows": "sep=,\nSweep of sm__cycles_elapsed.max [K],,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "an empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "a footnote": CLEAN + "Measured on a laptop,,,\n",
    "a total": CLEAN + "Total,3541996,3534009,3213.75\n",
    "exponents": CLEAN.replace("57411", "5.7411E+04"),
    "capitals": CLEAN.upper(),
    "a row of units": format_csv(
        [["K", ELAPSED, ACTIVE, DURATION], ["", "cycle", "cycle", "us"], *ROWS]
    ),
    "units in the cells": format_csv(
        [[*HEADER[:3], DURATION], [*ROWS[0][:3], "52.5 µs"], [*ROWS[1][:3], "3.16125ms"]]
    ),
    "Markdown": "".join(f"| {' | '.join(row)} |\n" for row in [HEADER, ["---"] * 4, *ROWS]),
    "one column a launch": format_csv(zip(HEADER, *ROWS, strict=True)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_handwritten_table_reads_the_same_in_any_format(read, form):
    profile = read(SAVED[form])
    assert get_metric_values(profile) == EXPECTED
    assert profile.frame("labels")["value"].tolist() == ["4", "16384"]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"K;{DURATION} [ms]\n4;8.054\n", "ambiguous"),
        (f'K,{DURATION} [ms]\n4,"8,054"\n', "ambiguous"),
        (f"K;{DURATION} [ms]\n4;8.05\n8;9,05\n", "mixes decimal"),
        (f"K,{ELAPSED},{ACTIVE}\n4,57,411,56,039\n", "more cells than the header"),
        (f"K,{DURATION}\n4,2.41\n", "no unit"),
        (f"K,{DURATION} [fortnight]\n4,2\n", "not a multiple of ns"),
        (f"K,{ELAPSED},{ACTIVE}\n4,574l1,56039\n", "'574l1'"),
        (f"{ELAPSED},{ELAPSED}\n4,5\n", "twice"),
        (f"K,{ELAPSED},{ACTIVE}\n4,57411,56039\n8,535", "truncated"),
    ],
)
def test_a_table_that_can_be_misread_is_refused(read, text, phrase):
    with pytest.raises(ncuan.UnreadableInput, match=phrase):
        read(text)


def test_an_average_row_is_excluded_but_a_kernel_named_sum_is_not(read):
    assert len(read(f"K,{ELAPSED}\n4,10\n8,20\nAverage,15\n").kernels) == 2
    assert len(read(f"kernel,{ELAPSED}\nadd,10\nsum,20\n").kernels) == 2


def test_durations_with_no_unit_are_nanoseconds_and_say_so(read):
    profile = read(f"K,{DURATION}\n4,2464\n")
    assert profile.kernels["duration_ns"].tolist() == [2464]
    assert get_warning_codes(ncuan.metrics(profile)) == ["unit_assumed"]


@pytest.mark.parametrize("transposed", [False, True])
def test_the_guis_export_is_read_in_both_orientations(read, transposed):
    cells = {
        "ID": "3",
        "Time": "2024-Nov-17 16:41:03",
        "Function Name": "scale",
        "Demangled Name": "void scale<float>(T1 *, int)",
        "Process": "[7] secret",
        "Device Name": "Tesla T4",
        "Grid Size": " 4096,    2,    1",
        "Block Size [block]": "  256,    1,    1",
        f"{DURATION} [usecond]": "1,162.56",
        "dram__bytes.sum [Mbyte]": "4.20",
        "inst_executed [inst]": "1,024 {12}",
    }
    rows = [list(cells), list(cells.values())]
    profile = read("\ufeff" + format_csv(zip(*rows, strict=True) if transposed else rows))
    assert get_metric_values(profile) == {
        (3, DURATION): 1_162_560,
        (3, "dram__bytes.sum"): 4_200_000,
        (3, "inst_executed"): 1024,
    }
    [kernel] = profile.kernels.to_dict("records")
    assert kernel["name"] == "void scale<float>(T1 *, int)"
    assert (kernel["grid_x"], kernel["grid_y"], kernel["block_x"]) == (4096, 2, 256)
    assert profile.devices["name"].tolist() == ["Tesla T4"]
    assert profile.frame("labels").empty


@pytest.mark.parametrize(
    ("printed", "unit", "value", "base", "resolution"),
    [
        ("8.054", "ms", 8_054_000, "ns", 1000),
        ("1.79", "usecond", 1790, "ns", 10),
        ("1.32", "cycle/nsecond", 1.32e9, "hz", 1e7),
        ("585.00", "Mhz", 585e6, "hz", 1e4),
        ("196.46", "Gbyte/s", 196.46e9, "byte/s", 1e7),
        ("32.77", "Kbyte/block", 32_770, "byte/block", 10),
        ("1.5e+09", "inst", 1.5e9, "inst", 1e8),
        ("13,19,50,764.71", "cycle", 131_950_764.71, "cycle", 0.01),
        ("131 950 764,71", "cycle", 131_950_764.71, "cycle", 0.01),
    ],
)
def test_values_are_in_base_units_with_their_precision(
    read, printed, unit, value, base, resolution
):
    [row] = read(
        format_details_csv(make_launch({f"some__thing.avg [{unit}]": printed}))
    ).metrics.to_dict("records")
    assert (row["value"], row["unit"]) == (value, base)
    assert row["resolution"] == pytest.approx(resolution)


def test_six_decimals_are_printed_with_a_point_in_every_locale(read):
    profile = read(
        format_details_csv(
            make_launch({f"{DURATION} [us]": "162.560000", "launch__stack_size": "1.024"})
        )
    )
    assert get_metric_values(profile) == {(0, DURATION): 162_560, (0, "launch__stack_size"): 1024}


def test_a_separator_in_a_count_is_a_thousands_separator(read):
    assert get_metric_values(
        read(format_details_csv(make_cycles_launch("117.344", "114.001")))
    ) == {(0, ELAPSED): 117_344, (0, ACTIVE): 114_001}


@pytest.mark.slow
@settings(max_examples=select_size(4, 12))
@given(
    st.lists(st.integers(0, 10**13), min_size=1, max_size=6),
    st.sampled_from([("", "."), (",", "."), (".", ","), ("\u202f", ","), ("’", ".")]),
)
def test_any_number_survives_any_locale(read, hundredths, marks):
    def format_number(number):
        return f"{number // 100:,}".replace(",", marks[0]) + f"{marks[1]}{number % 100:02}"

    profile = read(
        format_details_csv(
            *(make_launch({"a__b.avg [cycle]": format_number(n)}) for n in hundredths)
        )
    )
    assert profile.metrics["value"].tolist() == [number / 100 for number in hundredths]


def test_a_label_means_a_metric_only_with_its_section(read):
    shown = {
        "GPU Speed Of Light Throughput / Memory Throughput [%]": "61.84",
        "Memory Workload Analysis / Memory Throughput [Gbyte/s]": "196.46",
        "GPU Speed Of Light Throughput / SM Active Cycles [cycle]": "54",
        "Mine / Widgets": "3",
        "Launch Statistics / Function Cache Configuration": "CachePreferNone",
    }
    assert get_metric_values(read(format_details_csv(make_launch(shown)))) == {
        (0, "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"): 61.84,
        (0, "dram__bytes.sum.per_second"): 196.46e9,
        (0, "sm__cycles_active.avg"): 54,
        (0, "Mine: Widgets"): 3,
    }


@pytest.mark.parametrize("marker", ["n/a", "no data", "(!) nan", "(!) n/a", ""])
def test_a_missing_value_is_missing_and_not_zero(read, marker):
    assert math.isnan(
        get_metric_values(read(format_details_csv(make_cycles_launch(4820, marker))))[0, ACTIVE]
    )


def test_messages_program_output_and_rules_between_rows_change_nothing(read):
    clean = format_details_csv(make_cycles_launch(4820, 2045), make_cycles_launch(5000, 2000))
    header, *rows = clean.splitlines()
    rule = rows[0].rsplit(",", 3)[0] + ',"","","","Rule","OPT","Two\nlines, of advice"'
    noise = ['==PROF== Profiling "work', rule, 'a 5" disk, said the program', "12 done"]
    lines = ["Metric Name is my favourite", header]
    lines += [line for pair in zip(rows, noise, strict=True) for line in pair]
    assert get_metric_values(read("\n".join(lines) + "\n")) == get_metric_values(read(clean))


@pytest.mark.slow
def test_joined_exports_keep_every_launch(read):
    profile = read(
        format_details_csv(make_cycles_launch(4820, 2045))
        + format_details_csv(make_cycles_launch(5000, 2000))
    )
    assert ncuan.overhead(profile).launches["overhead_cycles"].tolist() == [2775, 3000]
    joined = read(f"K,{DURATION} [us]\n1,2.5\nK,{DURATION} [ms]\n2,2.5\n")
    assert joined.kernels["duration_ns"].tolist() == [2500, 2_500_000]


def test_a_details_page_sorted_by_metric_keeps_its_launches(read):
    header, *rows = csv.reader(io.StringIO((NCU / "flops.details.csv").read_text()))
    resorted = format_csv([header, *sorted(rows, key=lambda row: row[12])], delimiter=";")
    assert get_metric_values(read(resorted)) == get_metric_values(
        ncuan.load(NCU / "flops.details.csv")
    )


@pytest.mark.parametrize("name", ["flops.details.csv", "known_work.overhead.csv"])
@pytest.mark.parametrize("lost", [2, 3, 9, 30])
def test_a_file_truncated_inside_a_row_is_rejected(read, name, lost):
    with pytest.raises(ncuan.UnreadableInput, match="truncated"):
        read((NCU / name).read_bytes()[:-lost])


def test_a_file_truncated_between_the_rows_of_a_launch_warns(read):
    lines = (NCU / "flops.details.csv").read_text().splitlines(keepends=True)
    assert "truncated" in get_warning_codes(ncuan.metrics(read("".join(lines[:-4]))))


def test_a_summary_page_keeps_its_count_and_extremes(read):
    header = [
        "Kernel Name",
        "Invocations",
        "Metric Name",
        "Metric Unit",
        "Minimum",
        "Maximum",
        "Average",
    ]
    profile = read(format_csv([header, ["work", "1,000", DURATION, "us", "2.00", "4.00", "2.50"]]))
    assert profile.kernels["invocations"].tolist() == [1000]
    assert profile.metrics[["minimum", "value", "maximum"]].to_numpy().tolist() == [
        [2000, 2500, 4000]
    ]


def test_nvtx_names_become_labels():
    labels = ncuan.load(NCU / "gemm_sweep.raw.csv").frame("labels")
    assert labels.loc[labels["name"] == "K", "value"].tolist() == [str(2**n) for n in range(2, 15)]


@pytest.mark.parametrize("name", ["flops.raw.csv", "known_work.overhead.csv", "misspelt.csv"])
def test_the_arrow_and_the_general_reader_agree_on_a_raw_page(read, name):
    text = (NCU / name).read_text()
    fast, general = read(text), read(text.replace('"ID","Process ID"', 'ID,"Process ID"'))
    assert fast.metadata == general.metadata
    for frame in ("kernels", "metrics", "labels", "devices"):
        assert fast.frame(frame).astype(object).equals(general.frame(frame).astype(object))
