from . import history as history
from .analyses.compare.report import compare as compare
from .analyses.critical_path import critical_path as critical_path
from .analyses.events.report import events as events
from .analyses.idle.report import idle as idle
from .analyses.launches import launches as launches
from .analyses.memory.report import memory as memory
from .analyses.operators.report import operators as operators
from .analyses.ranges import ranges as ranges
from .analyses.ranks.report import ranks as ranks
from .analyses.serving.report import serving as serving
from .analyses.steps import steps as steps
from .analyses.summary import summary as summary
from .analyses.throughput.report import throughput as throughput
from .analyses.utilization.report import utilization as utilization
from .analyses.what_if.report import what_if as what_if
from .api import MissingData as MissingData
from .api import Profile as Profile
from .api import ProfileError as ProfileError
from .api import UnreadableInput as UnreadableInput
from .api import UsageError as UsageError
from .api import export as export
from .api import load as load
from .api import samples as samples
from .api import timeline as timeline
from .report.review import review as review

__version__: str
