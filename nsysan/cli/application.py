"""Every command of `nsysan`, in the order of `--help`."""

from nscommon.command import create_app, run_app
from nsysan.cli import analyses, compare, files, history, running

_CI_HEADING = "A change, and CI"

app = create_app(
    "nsysan",
    "Find what makes a GPU program slow, and what a fix would gain, from an Nsight Systems, "
    "PyTorch or nvprof profile. No GPU is needed.\n\n"
    "Begin with: nsysan report PROFILE -o page.html",
    {
        "Start here": {
            "report": analyses.run_report,
            "record": running.run_record,
            "tune": running.run_tune,
            "samples": files.run_samples,
        },
        "A training loop": {
            "critical-path": analyses.run_critical_path,
            "memory": analyses.run_memory,
            "operators": analyses.run_operators,
            "steps": analyses.run_steps,
            "what-if": analyses.run_what_if,
        },
        "A server": {"serving": analyses.run_serving},
        "A job of many ranks": {"ranks": analyses.run_ranks},
        _CI_HEADING: {"compare": compare.run_compare},
        "Where the time goes": {
            "events": analyses.run_events,
            "idle": analyses.run_idle,
            "launches": analyses.run_launches,
            "ranges": analyses.run_ranges,
            "summary": analyses.run_summary,
            "throughput": analyses.run_throughput,
            "utilization": analyses.run_utilization,
        },
        "Scripting and other tools": {
            "cache": files.run_cache,
            "export": files.run_export,
            "timeline": files.run_timeline,
        },
    },
)
app.add_typer(history.app, name="history", rich_help_panel=_CI_HEADING)


def main() -> None:
    run_app(app)
