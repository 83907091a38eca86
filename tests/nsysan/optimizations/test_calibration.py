"""The script that fits the factors, and the tables that it reads."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from benchmarks import predictions
from nsysan.optimizations.registry import load_optimizations
from nsysan.replay.costs import load_costs
from tests.resources import ROOT


def build_problem(measured_by_program):
    """Return a fit in which each prediction is 10 ms times the factor `ratio`, whose prior is 1."""
    factors = pd.DataFrame({"low": 0.5, "likely": 1.0, "high": 2.0, "prior": 1.0}, ["ratio"])
    rows = pd.DataFrame({"program": list(measured_by_program), "likely": 10.0})
    rows["measured_ms"] = list(measured_by_program.values())
    return factors, rows, pd.DataFrame({"ratio": 1.0}, rows.index)


def test_the_fit_recovers_a_known_factor_despite_an_outlier():
    problem = build_problem(dict.fromkeys("abcdefgh", 7.0) | {"outlier": 70.0})
    assert np.exp(predictions.fit_shifts(*problem)["ratio"]) == pytest.approx(0.7, rel=0.03)


def test_a_program_is_excluded_from_the_fit_for_its_prediction():
    first, second = (
        predictions.predict_held_out(*build_problem({"a": ms, "b": 8.0})) for ms in (6.0, 9.0)
    )
    assert first[0] == second[0]
    assert first[1] < second[1]


def test_each_timed_trial_becomes_a_row(tmp_path, monkeypatch):
    table_path, tune_path = tmp_path / "table.tsv", tmp_path / "tune.json"
    table_path.write_text(
        "program\tprofile\ttraced_ms\tchange\tmeasured_ms\nold\tx.json\t\t\t1.0\n"
    )
    trials = [
        {"changes": ["tf32", "compile"], "step_ns": 2_000_000},
        {"changes": ["cuda_graph"], "step_ns": None},
    ]
    tune_path.write_text(json.dumps({"baseline": {"step_ns": 5_000_000}, "trials": trials}))
    monkeypatch.setattr(predictions, "TABLE_PATH", table_path)
    predictions.add_trials("new", "y.json", tune_path)
    rows = predictions.read_measurements()[["program", "change", "measured_ms"]].to_numpy().tolist()
    assert rows == [["old", "", 1], ["new", "", 5], ["new", "tf32+compile", 2]]


def test_every_measured_change_and_every_factor_exists_in_the_code():
    changes = predictions.read_measurements()["change"].str.split("+").explode()
    assert set(changes) - {""} <= set(load_optimizations())
    source = "".join(path.read_text() for path in (ROOT / "nsysan").rglob("*.py"))
    assert set(load_costs()) <= set(re.findall(r'"(\w+)"', source))
