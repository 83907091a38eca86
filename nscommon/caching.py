"""The two caches for derived values: `memoize` within a process, and `persist` across commands."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, Protocol, cast

from nscommon.concurrency import get_lock


class Store:
    """The interface of a profile's disk cache. This base class stores nothing."""

    def __contains__(self, key: str) -> bool:
        return False

    def get_value(self, key: str, value_type: Any) -> Any:
        """Return the value of `key` as `value_type`. Raise KeyError if it is absent or corrupt."""
        raise KeyError(key)

    def put_value(self, key: str, value: object) -> None:
        """Store `value` for later commands, if there is space."""


class Persistable(Protocol):
    """An object whose derived values can be stored: a profile, or a view of one."""

    @property
    def store(self) -> Store: ...

    @property
    def cache_key(self) -> str:
        """Distinguishes the objects that share one `store`."""


def memoize[Owner, **P, T](
    function: Callable[Concatenate[Owner, P], T],
) -> Callable[Concatenate[Owner, P], T]:
    """Cache the results of `function` in the `memo` dictionary of its first argument.

    Results live as long as that object. Callers share them, and must not modify them.
    """

    @wraps(function)
    def get_or_compute(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        memo, key = vars(owner).setdefault("memo", {}), (function, *args, *kwargs.items())
        if key not in memo:
            with get_lock((id(memo), key)):  # Another thread may be computing it.
                if key not in memo:
                    memo[key] = function(owner, *args, **kwargs)
        return cast(T, memo[key])

    return get_or_compute


def persist[Owner: Persistable, **P, T](
    function: Callable[Concatenate[Owner, P], T],
    get_extra_key: Callable[[Owner], object] | None = None,
) -> Callable[Concatenate[Owner, P], T]:
    """Memoize `function`, and also keep its results in the `store` of its first argument.

    A result may depend only on the profile, on `cache_key`, on what `get_extra_key` returns, and on
    the other arguments, which need a stable `repr`. It is decoded as the annotated return type.
    """

    @wraps(function)
    def load_or_compute(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        inputs = owner.cache_key, get_extra_key and get_extra_key(owner), args, kwargs
        key = f"{function.__module__}.{function.__qualname__}{inputs!r}"
        with suppress(KeyError):
            return cast(T, owner.store.get_value(key, function.__annotations__["return"]))
        value = function(owner, *args, **kwargs)
        owner.store.put_value(key, value)
        return value

    return memoize(load_or_compute)
