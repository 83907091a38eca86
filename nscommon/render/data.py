"""JSON and CSV."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from nscommon import __version__
from nscommon.document import Document
from nscommon.privacy import redact_document
from nscommon.render.escape import escape_control_characters

FORMAT_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_dict(document: Document) -> dict[str, Any]:
    """Return the JSON result as Python values."""
    document = redact_document(document)
    envelope = {
        "format_version": FORMAT_VERSION,
        "nsysan_version": __version__,
        "analysis": document.analysis,
        "inputs": document.inputs,
        "verdict": document.verdict,
        "warnings": document.warnings,
        "findings": document.findings,
    }
    content = {**envelope, **document.data, "method": document.method}
    return {key: _to_json_value(value) for key, value in content.items()}


def to_json(document: Document) -> str:
    """Return strict ASCII JSON, in which missing and non-finite values are null."""
    return json.dumps(to_dict(document), indent=2, allow_nan=False) + "\n"


def _to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types; NaN and infinity become None."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or value is pd.NA:
        return None
    if isinstance(value, str | int):
        return value
    if isinstance(value, pd.DataFrame):
        return _to_json_value(value.to_dict("records"))
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        # A field keeps its released key after a rename with `metadata={"json_key": OLD_NAME}`.
        return {
            field.metadata.get("json_key", field.name): _to_json_value(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not field.name.startswith("_")
        }
    return [_to_json_value(item) for item in value]


def to_csv(table: pd.DataFrame) -> str:
    """Return CSV in which a spreadsheet evaluates no cell as a formula."""
    return escape_formulas(table).to_csv(index=False, lineterminator="\n")


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    safe = table.copy(deep=False)
    for column in table.columns:
        if table[column].dtype.kind not in "biuf":
            safe[column] = table[column].map(_escape_formula, na_action="ignore")
    return safe.rename(columns=_escape_formula)


def _escape_formula(cell: Any) -> Any:
    """Escape control characters, and prefix `'` to text that starts as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell)
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
