"""A mypy plugin that keeps only the shape-independent overloads of `ndarray.__getitem__`.

NumPy 2.6 declares about 60, and mypy tries each again at every level of a nested expression, so
`a[b[c[1:]]]` takes minutes. The arrays here have no static shape, so the others add no checks.
"""

from mypy.plugin import Plugin
from mypy.types import Overloaded

GENERAL_OVERLOAD_COUNT = 5
"""They are the last in the stub."""


class NumpyIndexingPlugin(Plugin):
    def get_method_signature_hook(self, fullname):
        if fullname == "numpy.ndarray.__getitem__":
            method = self.lookup_fully_qualified("numpy.ndarray").node.names["__getitem__"].node
            method.items = method.items[-GENERAL_OVERLOAD_COUNT:]
            method.type = Overloaded(method.type.items[-GENERAL_OVERLOAD_COUNT:])


def plugin(version):
    return NumpyIndexingPlugin
