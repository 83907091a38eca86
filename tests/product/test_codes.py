"""Every registered code can fire."""

import pkgutil
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from docs.reference import import_all_modules
from nscommon import diagnostics
from nscommon.diagnostics import FINDING_CODES, WARNING_CODES
from nscommon.profile import Profile
from tests import codes

CASES = [
    pytest.param(code, case, id=f"{area.name}-{code}")
    for area in pkgutil.iter_modules(codes.__path__)
    for code, case in import_module(f"tests.codes.{area.name}").CASES.items()
]


def test_every_code_has_a_case():
    import_all_modules()
    assert {case.values[0] for case in CASES} == {*WARNING_CODES, *FINDING_CODES}


@cache
def collect_codes(case):
    """Several codes can share one case."""
    with tempfile.TemporaryDirectory() as directory:
        result = case(Path(directory))
        if isinstance(result, Profile):
            return {warning.code for warning in result.metadata.warnings}
        content = result.to_dict()
    assert {warning["code"] for warning in content["warnings"]} <= set(WARNING_CODES)
    assert {finding["code"] for finding in content["findings"]} <= set(FINDING_CODES)
    return {entry["code"] for entry in content["warnings"] + content["findings"]}


def test_a_rule_gives_its_code_a_meaning_even_after_a_change_did(monkeypatch):
    monkeypatch.setattr(diagnostics, "FINDING_CODES", {})
    diagnostics.register_default_finding_code("shared", "The change's sign.")
    diagnostics.register_finding_code("shared", "The rule's meaning.")
    diagnostics.register_default_finding_code("shared", "Another change's sign.")
    assert diagnostics.FINDING_CODES["shared"].meaning == "The rule's meaning."


@pytest.mark.slow
@pytest.mark.parametrize(("code", "case"), CASES)
@pytest.mark.sweep(24)
def test_the_code_fires(code, case):
    assert code in collect_codes(case)
