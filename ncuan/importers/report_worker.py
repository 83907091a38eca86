"""Reads a report with NVIDIA's `ncu-report` package, and writes one JSON line per launch.

It runs in a subprocess, because the package is native code that crashes on some corrupt files. It
imports nothing from ncuan, so that it starts quickly.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

_TOOLKIT_HEADER = re.compile(
    r"cuda[^/]*/(?:.*/)?include/|/include/(?:crt|cub|cuda|thrust)/|/triton/language/", re.I
)
_REGISTER = re.compile(r"\bU?R\d+")
_OPCODE = re.compile(r"\s*(?:@\S+\s+)?(\S*)")
_ATOMIC = re.compile(r"ATOM|REDG?\.")
_CONVERSION = re.compile(r"F2F\.(?:F64\.F32|F32\.F64)")
_WRITES_NO_REGISTER = re.compile(r"ST|REDG?\.|BRA|BAR|EXIT|.?.?SETP")
_SELF_MOVE = re.compile(r"\bMOV(?:\.64)? (R\d+), \1\b")
_BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)")
_STALL = re.compile(r"smsp__pcsamp_warps_issue_stalled_(\w+?)(?<!_not_issued)")
_WARP_THREADS = 32
_INSTRUCTION_BYTES = 16
_SCHEDULERS = 4
_MIN_PASS_SHARE = 0.2
"""The share of a kernel's global loads between two reductions that counts as a pass over
its data.
"""
_MAX_HOT_LINES = 5
_MAX_KERNEL_INSTRUCTIONS = 8_000
_MAX_TOTAL_INSTRUCTIONS = 100_000
"""Limits the disassembly, which takes about one second per 20,000 instructions."""
_MAX_CODE_LENGTH = 100


class SourceRow(NamedTuple):
    """A row of the frame `source_lines`."""

    name: str
    value: float
    file: str | None = None
    line: int | None = None
    inlined_from: str | None = None
    code: str | None = None


SourcePosition = tuple[str, int, str | None]
"""A file name without its directory, a line, and the toolkit header that was inlined there."""


def _read_source_counter(action: Any, *names: str) -> Counter[int]:
    """Return the first of the counters `names` that the launch has, by instruction address."""
    for metric in filter(None, map(action.metric_by_name, names)):
        if metric.has_correlation_ids():
            addresses, count = metric.correlation_ids(), metric.num_instances()
            return Counter({addresses.as_uint64(i): metric.as_uint64(i) for i in range(count)})
    return Counter()


def _map_source_positions(action: Any, code: dict[int, str]) -> dict[int, SourcePosition]:
    """Return the source position of each instruction.

    For an inlined call such as atomicAdd, the report has only the line in NVIDIA's header. The
    user's line is then taken to be the last one that computed an operand of the instruction.
    """
    positions: dict[int, SourcePosition] = {}
    written: dict[str, SourcePosition] = {}
    for address, text in code.items():
        if not (info := action.source_info(address)):
            continue
        path = PureWindowsPath(info.file_name())
        position: SourcePosition = (path.name, info.line(), None)
        registers = _REGISTER.findall(text)
        result = registers[:1] if not _WRITES_NO_REGISTER.match(_parse_opcode(text)) else []
        operands = [written[name] for name in registers[len(result) :] if name in written]
        if _TOOLKIT_HEADER.search(path.as_posix()) and operands:
            position = (*max(operands, key=lambda operand: operand[1])[:2], path.name)
        if position[2] or not _TOOLKIT_HEADER.search(path.as_posix()):
            written |= dict.fromkeys(result, position)
        positions[address] = position
    return positions


def _parse_opcode(text: str) -> str:
    match = _OPCODE.match(text)
    return match[1] if match else ""


def _get_entry_address(action: Any) -> int:
    """Return the address of the kernel's first instruction, or 0."""
    starts = action.metric_by_name("launch__function_pcs")
    return int(starts.as_uint64(0)) if starts and starts.num_instances() else 0


def _read_listing(action: Any) -> dict[int, str]:
    """Return the SASS by address, up to the last EXIT. The subroutines after it rarely run."""
    code: dict[int, str] = {}
    address = _get_entry_address(action)
    while address and len(code) < _MAX_KERNEL_INSTRUCTIONS and (text := action.sass_by_pc(address)):
        code[address] = text
        address += _INSTRUCTION_BYTES
    end = max((pc for pc in code if _parse_opcode(code[pc]) == "EXIT"), default=address)
    return {pc: text for pc, text in code.items() if pc <= end and _parse_opcode(text) != "NOP"}


def _get_metric_value(action: Any, name: str) -> float:
    """Return metric `name` of the launch `action`, or 0 if it is absent."""
    metric = action.metric_by_name(name)
    return float(metric.value() or 0) if metric else 0


def _estimate_instructions_per_warp(action: Any) -> int:
    """Estimate from the default sections. Return 0 without them."""
    share = _get_metric_value(action, "sm__inst_executed.avg.pct_of_peak_sustained_elapsed") / 100
    slots = _SCHEDULERS * _get_metric_value(action, "device__attribute_multiprocessor_count")
    executed = share * slots * _get_metric_value(action, "gpc__cycles_elapsed.max")
    warps = _get_metric_value(action, "launch__grid_size") * -(
        -_get_metric_value(action, "launch__block_size") // 32
    )
    return round(executed / warps) if warps and executed > 0 else 0


def _estimate_execution_counts(code: dict[int, str], total: int) -> Counter[int]:
    """Estimate each instruction's executions per warp, assuming one trip count for all loops and a
    sum of `total`.
    """
    # A branch that leads backwards closes a loop.
    targets = {pc: int(match[1], 16) for pc in code if (match := _BRANCH.search(code[pc]))}
    loops = {target: pc for pc, target in targets.items() if target in code and target < pc}
    depths = {pc: sum(start <= pc <= end for start, end in loops.items()) for pc in code}
    sizes, trip_count = Counter(depths.values()), 1.0
    while loops and sum(size * trip_count**depth for depth, size in sizes.items()) < total:
        trip_count *= 1.1
    return Counter({pc: round(trip_count**depth) for pc, depth in depths.items()})


def _iter_instruction_mix(
    name: str, action: Any, code: dict[int, str], counts: Counter[int]
) -> Iterator[SourceRow]:
    """Yield the count of each opcode, of self-moves, and of passes over global memory."""
    opcodes: Counter[str] = Counter()
    loads_between_reductions = [0]
    for address, text in code.items():
        opcodes[opcode := _parse_opcode(text)] += counts[address]
        if opcode.startswith("LDG."):
            loads_between_reductions[-1] += counts[address]
        elif opcode.startswith(("SHFL", "BAR")):
            loads_between_reductions.append(0)
    info = action.source_info(next(iter(code)))
    file = PureWindowsPath(info.file_name()).name if info else None
    yield from (SourceRow(name, count, file, code=opcode) for opcode, count in opcodes.items())
    yield SourceRow("self_moves", sum(counts[pc] for pc in code if _SELF_MOVE.search(code[pc])))
    min_loads = _MIN_PASS_SHARE * sum(loads_between_reductions)
    yield SourceRow("load_passes", sum(loads > min_loads for loads in loads_between_reductions))


def _read_counted_rows(action: Any) -> list[SourceRow]:
    """Return the instruction mix, each line's excess work, and the stall reasons of the hottest
    lines.
    """
    executed = _read_source_counter(action, "inst_executed")
    code = {address: action.sass_by_pc(address) for address in sorted(+executed)}
    if not any(code.values()):
        return []

    def read_counter(name: str) -> Counter[int]:
        old_name = name.replace("theoretical_", "").replace("wavefronts", "sectors")
        return _read_source_counter(action, name, old_name)

    def compute_excess(name: str) -> Counter[int]:
        return read_counter(name) - read_counter(f"{name}_ideal")

    def count_opcode(pattern: re.Pattern[str]) -> Counter[int]:
        return Counter({pc: executed[pc] for pc in code if pattern.match(_parse_opcode(code[pc]))})

    slots = Counter({address: count * _WARP_THREADS for address, count in executed.items()})
    measures = {
        "excess_sectors": compute_excess("memory_l2_theoretical_sectors_global"),
        "excess_wavefronts": compute_excess("memory_l1_wavefronts_shared"),
        "local_sectors": read_counter("memory_l2_theoretical_sectors_local"),
        "idle_lanes": slots - read_counter("thread_inst_executed_true"),
        "atomics": count_opcode(_ATOMIC),
        "conversions": count_opcode(_CONVERSION),
        "instructions": executed,
        "samples": read_counter("smsp__pcsamp_sample_count"),
    }
    # A zero records that the instructions were read and none of them converts.
    rows = [SourceRow("conversions", 0), *_iter_instruction_mix("executed", action, code, executed)]
    return [*rows, *_aggregate_by_position(action, code, measures)]


def _aggregate_by_position(
    action: Any, code: dict[int, str], measures: dict[str, Counter[int]]
) -> Iterator[SourceRow]:
    """Sum `measures` by source line. Without line information, keep the hottest instructions."""
    positions = _map_source_positions(action, code)

    def sum_by_position(values: Counter[int]) -> Counter[SourcePosition | int]:
        totals: Counter[SourcePosition | int] = Counter()
        for address, value in (+values).items():
            totals[positions.get(address, address)] += value
        return totals

    sums = {name: sum_by_position(values) for name, values in measures.items()}
    heat = "samples" if sums["samples"] else "instructions"
    hottest = {
        position
        for name, values in sums.items()
        for position, _ in values.most_common(_MAX_HOT_LINES if name == heat else 1)
    }
    for name in action.metric_names():
        if stall := _STALL.fullmatch(name):
            stalled = sum_by_position(_read_source_counter(action, name))
            sums[f"stall_{stall[1]}"] = Counter({p: stalled[p] for p in hottest if stalled[p]})
    texts = _read_code_texts(action, code, positions, measures[heat], hottest)
    for name, values in sums.items():
        elsewhere = 0
        for position, value in values.items():
            if isinstance(position, tuple):
                yield SourceRow(name, value, *position, texts.get(position))
            elif position in texts:
                yield SourceRow(name, value, code=texts[position])
            else:
                elsewhere += value
        if elsewhere:
            yield SourceRow(name, elsewhere)


def _read_code_texts(
    action: Any,
    code: dict[int, str],
    positions: dict[int, SourcePosition],
    samples: Counter[int],
    selected: set[SourcePosition | int],
) -> dict[SourcePosition | int, str]:
    """Return each selected line's source text if ncu imported it, or else its most sampled
    instruction.
    """
    files = {PureWindowsPath(path).name: text for path, text in action.source_files().items()}
    texts, start = {}, min(code)
    for address in sorted(code, key=samples.__getitem__):
        if (position := positions.get(address, address)) in selected:
            texts[position] = code[address]
    for position, text in texts.items():
        if isinstance(position, tuple):
            lines = files.get(position[0], "").split("\n")
            text = "".join(lines[position[1] - 1 : position[1]]) or text
        else:
            text = f"{position - start:#06x} {text}"
        texts[position] = " ".join(text.split())[:_MAX_CODE_LENGTH]
    return texts


def _get_kernel_name(action: Any) -> str:
    return str(action.name(action.NameBase_DEMANGLED) or action.name())


def _serialize_launch(action: Any, units: dict[str, str], rows: list[SourceRow]) -> dict[str, Any]:
    """Return a launch's JSON record, with only the units that it adds to `units`."""
    values, new_units = {}, {}
    for name in action.metric_names():
        metric = action.metric_by_name(name)
        try:
            values[name] = metric.value()
        except (RuntimeError, TypeError, ValueError):
            values[name] = None
        if name not in units:
            units[name] = new_units[name] = metric.unit()
    state = action.nvtx_state()
    domains = [state.domain_by_id(domain) for domain in state.domains()] if state else []
    ranges = [name for domain in domains for name in domain.push_pop_ranges()]
    return {
        "name": _get_kernel_name(action),
        "nvtx": ranges[-1] if ranges else "",
        "values": values,
        "units": new_units,
        "source_lines": rows,
    }


def _estimate_listed_rows(actions: list[Any]) -> dict[int, list[SourceRow]]:
    """Estimate the instruction mix, by launch index, of launches without executed-instruction
    counts.

    The longest launches come first, in case the report exceeds `_MAX_TOTAL_INSTRUCTIONS`.
    """
    listings: dict[tuple[str, int], dict[int, str]] = {}
    mixes: dict[tuple[str, int, int], list[SourceRow]] = {}
    rows, budget = {}, _MAX_TOTAL_INSTRUCTIONS
    durations = [_get_metric_value(action, "gpu__time_duration.sum") for action in actions]
    for position in sorted(range(len(actions)), key=durations.__getitem__, reverse=True):
        action = actions[position]
        if action.metric_by_name("inst_executed") or not (
            total := _estimate_instructions_per_warp(action)
        ):
            continue
        # Triton compiles one name into many kernels, each at an address of its own.
        kernel = (_get_kernel_name(action), _get_entry_address(action))
        if kernel not in listings and budget > 0:
            listings[kernel] = _read_listing(action)
            budget -= len(listings[kernel])
        if code := listings.get(kernel):
            if (key := (*kernel, total)) not in mixes:
                mixes[key] = list(
                    _iter_instruction_mix(
                        "listed", action, code, _estimate_execution_counts(code, total)
                    )
                )
            rows[position] = mixes[key]
    return rows


def main(report: str, output: str) -> None:
    """Write each launch in the file `report` as a line of JSON to `output`."""
    import ncu_report

    context = ncu_report.load_report(report)
    ranges = [context.range_by_idx(index) for index in range(context.num_ranges())]
    actions = [each.action_by_idx(index) for each in ranges for index in range(each.num_actions())]
    listed = _estimate_listed_rows(actions)
    units: dict[str, str] = {}
    with Path(output).open("w", encoding="ascii") as lines:
        for position, action in enumerate(actions):
            rows = listed.get(position) or _read_counted_rows(action)
            print(json.dumps(_serialize_launch(action, units, rows)), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
