"""The process-wide settings of a command."""

import gc
import os
import signal
import subprocess
import sys
import warnings

import pytest

from nscommon.command import create_app, get_user_environment, run_app
from tests.resources import get_fixture_path


def run_function(function, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program", "run"])
    with pytest.raises(SystemExit):
        run_app(create_app("program", "", {"Commands": {"run": function}}))


def test_settings_are_restored_after_a_command(monkeypatch):
    def read_settings():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)]
        return handlers, gc.get_threshold(), dict(os.environ), list(warnings.filters)

    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    monkeypatch.delenv("NSYSAN_DEBUG")
    before, during = read_settings(), []
    run_function(lambda: during.extend([read_settings(), get_user_environment()]), monkeypatch)
    assert during[0][0] != before[0]
    assert during[0][2]["OPENBLAS_NUM_THREADS"] == "1"
    assert during[1] == before[2]
    assert read_settings() == before


@pytest.mark.parametrize(("debug_value", "warning_count"), [("", 0), ("1", 1)])
def test_library_warnings_are_shown_only_in_debug_mode(monkeypatch, debug_value, warning_count):
    monkeypatch.setenv("NSYSAN_DEBUG", debug_value)
    with warnings.catch_warnings(record=True, action="always") as caught:
        run_function(lambda: warnings.warn("old", FutureWarning, stacklevel=1), monkeypatch)
    assert len(caught) == warning_count


@pytest.mark.slow
def test_debug_mode_logs_why_an_analysis_was_skipped():
    command = [sys.executable, "-m", "nsysan", "report", get_fixture_path("flops")]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "DEBUG nscommon.errors: Skipped serving: " in process.stderr


@pytest.mark.slow
def test_a_page_from_the_worker_equals_one_rendered_in_process(run, tmp_path):
    arguments = ["report", get_fixture_path("train_base_1"), "-o", str(tmp_path / "page.html")]
    subprocess.run([sys.executable, "-m", "nsysan", *arguments], capture_output=True, check=True)
    from_worker = (tmp_path / "page.html").read_text("utf-8")
    assert run("nsysan", *arguments).code == 0
    assert (tmp_path / "page.html").read_text("utf-8") == from_worker
