"""The public functions of `nsysan.history`, with argument conversion and their reports."""

from nscommon.arguments import convert_arguments
from nscommon.result import build_document
from nsysan.history.commands import add, baseline, remove, show
from nsysan.history.commands import list_histories as list
from nsysan.history.report import describe_added, describe_listing, describe_trend
from nsysan.importers import load

__all__ = ["add", "baseline", "list", "remove", "show"]

build_document.register(describe_added)
build_document.register(describe_listing)
build_document.register(describe_trend)
convert_arguments(globals(), load)
