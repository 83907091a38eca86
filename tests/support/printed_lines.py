"""Every line of code and every flag that a change prints, with usual values in its fields."""

import json
from itertools import product

from nsysan.optimizations.registry import get_fix, load_optimizations
from nsysan.optimizations.step import TrainingFramework

VALUES = {
    "count": 2,
    "layer": "LSTM",
    "workers": 2,
    "size": 50257,
    "padded": 50304,
    "chunk": 1024,
    "requests": 600,
    "tokens": 608,
    "line": "",
    "status": "",
}


def list_printed_lines():
    """Commands that only show something are left out."""
    lines = {
        fix.line.format(**optimization.derive_values(VALUES | {"dtype": dtype}))
        for optimization in load_optimizations().values()
        for fix in optimization.fixes
        for dtype in ("bfloat16", "float16")
    }
    return sorted(
        line for line in lines if line and not line.startswith(("nsysan ", "nvidia-smi "))
    )


def list_framework_fixes():
    """Return the line for each optimization, training framework, case and dtype."""
    keys = product(
        load_optimizations(),
        TrainingFramework,
        (None, "upload", "training"),
        ("bfloat16", "float16"),
    )
    values = VALUES | dict.fromkeys(("advice", "place", "rank", "details"), "")
    return {" ".join(map(str, key)): get_fix(*key[:3], dtype=key[3], **values).line for key in keys}


if __name__ == "__main__":
    print(json.dumps({"lines": list_printed_lines(), "fixes": list_framework_fixes()}))
