from .api import MissingData as MissingData
from .api import Profile as Profile
from .api import ProfileError as ProfileError
from .api import UnreadableInput as UnreadableInput
from .api import UsageError as UsageError
from .api import compare as compare
from .api import diagnose as diagnose
from .api import load as load
from .api import metrics as metrics
from .api import overhead as overhead
from .api import record as record
from .api import review as review
from .api import throughput as throughput

__version__: str
