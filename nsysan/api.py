"""The public names other than analyses: loading, exporting, and the error classes."""

from nscommon.arguments import convert_arguments
from nscommon.errors import MissingData, ProfileError, UnreadableInput, UsageError
from nscommon.profile import Profile
from nsysan.exporters.files import export, samples
from nsysan.exporters.timeline.export import timeline
from nsysan.importers import load

__all__ = [
    "MissingData",
    "Profile",
    "ProfileError",
    "UnreadableInput",
    "UsageError",
    "export",
    "load",
    "samples",
    "timeline",
]

convert_arguments(globals(), load)
