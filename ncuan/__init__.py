"""Why kernels are slow, and how fast they run, from Nsight Compute and nvprof counters."""

import lazy_loader

from nscommon import __version__ as __version__

# The names are listed in __init__.pyi and load on first use, so that --help imports no dataframes.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]
