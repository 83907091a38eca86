"""Traces, summaries and timings that a tool printed and a person saved."""

import re

import pytest

import nsysan
from nsysan.importers.text.timings import load_timings
from tests.resources import get_shared_path
from tests.support.builder import get_single_row, list_warning_codes

NSYS_TRACE = """\
Start (ns),Duration (ns),CorrId,GrdX,GrdY,GrdZ,BlkX,BlkY,BlkZ,Bytes (MB),SrcMemKd,DstMemKd,Device,Ctx,Strm,Name
1000000,2500,5,,,,,,,1.250,Pageable,Device,Test GPU (1),1,7,[CUDA memcpy HtoD]
1004000,1500,6,4,1,1,32,1,1,,,,Test GPU (1),1,7,"add(float *, int)"
"""
NVPROF_CSV = """\
==7== Profiling result:
"Start","Duration","Grid X","Grid Y","Grid Z","Block X","Block Y","Block Z","Size","SrcMemType","Device","Context","Stream","Name","Correlation_ID"
ms,us,,,,,,,KB,,,,,,
1.000000,2.500000,,,,,,,1220.703125,"Pageable","Test GPU (1)","1","7","[CUDA memcpy HtoD]",5
1.004000,1.500000,4,1,1,32,1,1,,,"Test GPU (1)","1","7","add(float *, int)",6
"""
NVPROF_TEXT = """\
program output
==7== Profiling result:
   Start  Duration   Grid Size  Block Size        Size  SrcMemType        Device  Context  Stream  Name
1.0000ms  2.5000us           -           -  1220.703125KB    Pageable  Test GPU (1)        1       7  [CUDA memcpy HtoD]
1.0030ms         -           -           -           -           -             -        -       -  [Unified Memory CPU page faults]
1.0040ms  1.5000us     (4 1 1)    (32 1 1)           -           -  Test GPU (1)        1       7  add(float *, int) [6]

Regs: Number of registers.
"""
STATS = """\
[4/7] Executing 'cuda_api_sum' stats report

 Time (%)  Total Time (ns)  Num Calls  Avg (ns)   Med (ns)   Min (ns)  Max (ns)  StdDev (ns)        Name
 --------  ---------------  ---------  ---------  ---------  --------  --------  -----------  -----------------
     86.9          289,214          1  289,214.0  289,214.0   289,214   289,214          0.0  cuLibraryLoadData
     13.1           43,523          1   43,523.0   43,523.0    43,523    43,523          0.0  cudaLaunchKernel

[5/7] Executing 'cuda_gpu_kern_sum' stats report

 Time (%)  Total Time (ns)  Instances  Avg (ns)  Med (ns)  Min (ns)  Max (ns)  StdDev (ns)  Name
 --------  ---------------  ---------  --------  --------  --------  --------  -----------  -----------------
    100.0            1,761          1   1,761.0   1,761.0     1,761     1,761          0.0  add(float *, int)
"""
SAVED_AS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "from a web page": lambda text: re.sub(r"(?<=\D) | (?=\D)", "\xa0", text).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "title and blank rows": lambda text: ("My run\n\n" + text.replace("\n", "\n\n")).encode(),
}


@pytest.fixture
def saved(tmp_path):
    def save_content(content):
        path = tmp_path / "saved"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save_content


@pytest.mark.slow
@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    "text",
    [
        NSYS_TRACE,
        NVPROF_CSV,
        NVPROF_TEXT,
        NSYS_TRACE.replace(",", ";").replace("*;", "*,").replace("1.250", "1,250"),
        NSYS_TRACE.replace("1.250", '"1,250"'),
    ],
    ids=["nsys", "nvprof csv", "nvprof text", "german spreadsheet", "german nsys"],
)
def test_every_printed_trace_gives_the_same_frames(saved, text, form):
    profile = nsysan.load(saved(SAVED_AS[form](text)))
    kernel, copy = get_single_row(profile.kernels), get_single_row(profile.transfers)
    assert [
        kernel[key] for key in ("name", "start_ns", "end_ns", "grid_x", "block_x", "device")
    ] == ["add(float *, int)", 1_004_000, 1_005_500, 4, 32, 1]
    assert [copy[key] for key in ("direction", "bytes", "source_memory", "duration_ns")] == [
        "Host-to-Device",
        1_250_000,
        "pageable",
        2500,
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-32"])
def test_names_keep_their_letters_in_every_encoding(saved, encoding):
    text = NSYS_TRACE.replace("add", "étape_µ€")
    assert get_single_row(nsysan.load(saved(text.encode(encoding))).kernels)["name"].startswith(
        "étape_µ€"
    )


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_is_read_where_its_letters_are_latin_1(saved, encoding):
    text = NSYS_TRACE.replace("add", "étape_µ")
    assert get_single_row(nsysan.load(saved(text.encode(encoding))).kernels)["name"].startswith(
        "étape_µ"
    )


def test_a_programs_binary_output_does_not_hide_the_table(saved):
    assert len(nsysan.load(saved(b"\x81\xff\x90\n" + NSYS_TRACE.encode())).kernels) == 1


def test_a_row_that_is_cut_short_is_reported(saved):
    result = nsysan.utilization(nsysan.load(saved(NSYS_TRACE + "1009000,15")))
    assert "unreadable_rows" in list_warning_codes(result)
    assert get_single_row(result.devices)["busy_ns"] == 4000


STATS_CSV = (
    "Time (%),Total Time (ns),Instances,Avg (ns),Name\n"
    '60.0,3000,1,3000.0,"add(float *, int)"\n40.0,2000,1,2000.0,"mul(float *, int)"\n'
)
NVPROF_SUMMARY_CSV = (
    '"Type","Time(%)","Time","Calls","Avg","Min","Max","Name"\n,%,us,,us,us,us,\n'
    '"GPU activities",60,3,1,3,3,3,"add(float *, int)"\n'
    '"GPU activities",40,2,1,2,2,2,"mul(float *, int)"\n'
)


@pytest.mark.parametrize("text", [STATS_CSV, NVPROF_SUMMARY_CSV, NSYS_TRACE])
@pytest.mark.parametrize("lost", [2, 7, 8, 12])
def test_a_file_that_is_cut_inside_a_quoted_name_says_so(saved, text, lost):
    result = nsysan.summary(saved(text[:-lost]))
    assert list_warning_codes(result) == ["unreadable_rows"]
    assert set(result.kernels["name"]) <= {"add(float *, int)"}


@pytest.mark.parametrize(
    "text",
    [
        NSYS_TRACE.replace("1.250", "#####"),
        STATS_CSV + "Total (MB),Count,Avg (MB),Operation\n#####,2,0.625,[CUDA memset]\n",
    ],
)
def test_a_size_that_cannot_be_read_is_reported(saved, text):
    [warning] = nsysan.summary(saved(text)).warnings
    assert (warning.code, "size" in warning.message) == ("unreadable_rows", True)


@pytest.mark.parametrize("command", ["summary", "ranges", "report"])
def test_a_summary_of_only_ranges_gets_no_circular_advice(run, saved, command):
    path = saved("Time (%),Total Time (ns),Instances,Style,Range\n100.0,2000,2,PushPop,:step\n")
    outcome = run("nsysan", command, path)
    outcome.assert_fails(3, "only the host times of NVTX ranges", "--report cuda_gpu_kern_sum")


def test_coarse_start_times_are_called_an_estimate(saved):
    text = NVPROF_TEXT.replace("1.0000ms", "1.00001s").replace("1.0040ms", "1.00002s")
    assert "coarse_timestamps" in list_warning_codes(nsysan.utilization(nsysan.load(saved(text))))


@pytest.mark.slow
@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("marks", [",.", ".,", "\u202f,"])
def test_saved_stats_are_read_under_any_locale(saved, form, marks):
    text = STATS.replace("*,", "*;").translate(str.maketrans(",.", marks)).replace("*;", "*,")
    result = nsysan.summary(nsysan.load(saved(SAVED_AS[form](text))))
    assert result.api_calls["total_ns"].tolist() == [289_214, 43_523]
    assert [get_single_row(result.kernels)[key] for key in ("name", "median_ns")] == [
        "add(float *, int)",
        1761,
    ]


def test_in_csv_only_the_sizes_follow_the_locale(saved):
    text = (
        "Time (%),Total Time (ns),Count,Avg (ns),Operation\n100.0,2001,2,1000.5,[CUDA memset]\n"
        'Total (MB),Count,Avg (MB),Operation\n"1,250",2,"0,625",[CUDA memset]\n'
    )
    memset = get_single_row(nsysan.summary(nsysan.load(saved(text))).transfers)
    assert (memset["mean_ns"], memset["total_bytes"]) == (1000.5, 1_250_000)


def test_a_summary_explains_a_measured_time_without_overclaiming(run, saved):
    arguments = ("nsysan", "events", saved(STATS), "--measured", "53us")
    result = run(*arguments, "--format", "json").json["reconciliation"]
    assert (result["difference_ns"], result["likely_cause"]) == (53_000 - 1_761, "launch_cost")
    text = " ".join(run(*arguments).out.split())
    assert "51.2 µs" in text
    assert "cudaLaunchKernel took 43.5 µs" in text
    assert "289 µs, more than the whole difference, so this timer cannot include it" in text


@pytest.mark.parametrize(
    ("measured_ns", "cause"),
    [(1_800, "none"), (900, "wrong_stream"), (350_000, "module_load"), (9_000_000, "unknown")],
)
def test_the_likely_source_depends_on_what_fits_in_the_timer(saved, measured_ns, cause):
    result = nsysan.events(nsysan.load(saved(STATS)), measured_ns=[measured_ns])
    assert result.reconciliation.likely_cause == cause


@pytest.mark.parametrize("command", ["utilization", "idle", "launches", "ranges", "events"])
def test_other_commands_say_what_a_summary_cannot_show(run, saved, command):
    run("nsysan", command, saved(STATS)).assert_fails(3, "saved summary", "nsys profile")


def test_nvprofs_summary_keeps_calls_apart_and_skips_its_tables_per_range(saved):
    header = "            Type  Time(%)      Time     Calls       Avg       Min       Max  Name\n"
    kernel = " GPU activities:   75.00%  3.0000ms         2  1.5000ms  1.0000ms  2.0000ms  add(float*, int)\n"
    text = (
        f"==7== Profiling result:\n{header}{kernel}"
        "                   25.00%  1.0000ms         1  1.0000ms  1.0000ms  1.0000ms  [CUDA memcpy "
        "HtoD]\n"
        "      API calls:  100.00%  1.50000s         3  500.00ms     900ns  1.20000s  cudaMalloc\n"
        f'==7== NVTX result:\n==7==       Range "phase"\n{header}{kernel}'
    )
    result = nsysan.summary(nsysan.load(saved(text)))
    assert get_single_row(result.kernels)["total_ns"] == 3_000_000
    assert get_single_row(result.transfers)["total_ns"] == 1_000_000
    assert (
        get_single_row(result.api_calls)["total_ns"],
        get_single_row(result.api_calls)["min_ns"],
    ) == (1.5e9, 900)


@pytest.mark.parametrize(
    ("name", "table", "count", "total_ns"),
    [
        ("nsys/old_stats_four_digit_groups.txt", "kernels", 38_928, 845_211_450),
        ("nsys/old_stats_four_digit_groups.txt", "os_calls", 747_227, 706_732_369_293),
        ("nsys/2025_cutlass_pair.stdout.txt", "api_calls", 3, 179_193_954),
        ("nvprof/summary.csv", "kernels", 6_000, 268_352_834),
    ],
)
def test_public_summaries_give_their_printed_totals(name, table, count, total_ns):
    top = getattr(nsysan.summary(nsysan.load(get_shared_path(f"public/{name}"))), table).iloc[0]
    assert (top["count"], top["total_ns"]) == (count, total_ns)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    "text",
    [
        "label,repeat,elapsed_ms\na,0,0.0215\nb,1,2\n",
        "label;Time (µs)\na;21,5\nb;2000\n",
        "start_ns\telapsed [ns]\n5\t21500\n9\t2000000\n",
        "label,elapsed_ms\na,0.0215\nb,2\nTotal,2.0215\n",
        "21.5us\n2 ms\n",
        "21,5 µs\n0,002s\n",
        "Device 0 ready\nkernel 1 time: 0.0215 ms\nkernel 2 time: 2.0e0 ms\n",
        "run,elapsed\n1,21500ns\n2,2ms\n",
        "a,0,21.5us\nb,1,2ms\n",
    ],
)
def test_timings_are_read_as_programs_print_them(saved, text, form):
    assert load_timings(saved(SAVED_AS[form](text))) == [21_500, 2_000_000]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.0215\n2\n", "line 1 has a number with no unit"),
        ("1,21us\n2,22us\n", "ambiguous"),
        ("1,250 ms\n", "ambiguous"),
        ("cpu_ms,gpu_ms\n1,2\n", "several columns"),
        ("label,elapsed_ms\na,1\nb,n/a\n", "line 3"),
        ("label,elapsed_ms\na,0,5\n", "more cells"),
    ],
)
def test_timings_that_could_be_misread_are_refused(saved, text, cause):
    with pytest.raises(nsysan.UnreadableInput, match=cause):
        load_timings(saved(text))
