"""The measurements that `nsysan record` adds to a profile, as one JSON object."""

from pathlib import PureWindowsPath
from typing import Annotated, Any

import msgspec

from nscommon.diagnostics import Location
from nscommon.profile import Recording, TrainingFramework
from nscommon.units import MAX_DURATION_NS

_StepTime = Annotated[float, msgspec.Meta(ge=1, le=MAX_DURATION_NS)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


def parse_recording(data: bytes | msgspec.Raw) -> Recording | None:
    """Parse the JSON object, omitting each invalid field. Return None if `data` is no object."""
    if not (fields := _decode_or_none(data, dict[str, msgspec.Raw])):
        return None

    def decode_field(name: str, value_type: Any) -> Any:
        return _decode_or_none(fields.get(name, b"null"), value_type)

    step_ns = decode_field("step_ns", _StepTime)
    locations = {
        role: _remove_absolute_directory(location)
        for role, raw in (decode_field("locations", dict[str, msgspec.Raw]) or {}).items()
        if (location := _decode_or_none(raw, Location)) and 0 <= location.line < 2**31
    }
    return Recording(
        step_ns=round(step_ns) if step_ns else None,
        step_count=decode_field("step_count", _Count) or 0,
        framework=decode_field("framework", TrainingFramework),
        locations=locations,
    )


def _decode_or_none(data: bytes | msgspec.Raw, value_type: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=value_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _remove_absolute_directory(location: Location) -> Location:
    """Reduce an absolute path, which can contain the user's name, to its last component."""
    path = PureWindowsPath(location.file)  # Parses both separators.
    return Location(path.name, location.line, location.function) if path.anchor else location
