"""Argument conversion for the public functions: paths become profiles, NumPy values built-ins.

An argument that cannot be converted to its parameter's annotated type raises `UsageError`.
"""

import inspect
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import msgspec
import numpy as np

from nscommon.errors import UsageError
from nscommon.output import StrPath
from nscommon.profile import Profile

type Load = Callable[[StrPath], Profile]

Nanoseconds = Annotated[int, "rounded"]
"""An integer parameter that also accepts any finite float, and rounds it."""


@dataclass(frozen=True)
class Loader:
    """Metadata for `Annotated[Profile, ...]`: the function that loads this parameter's path."""

    load: Load


_TYPE_NAMES: Mapping[object, str] = {
    Profile: "a profile or its path",
    os.PathLike: "a path",
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    Mapping: "a dictionary",
}


def convert_arguments(namespace: MutableMapping[str, Any], load: Load) -> None:
    """Apply `converting(load)` to each function in a module's `__all__`."""
    for name in namespace["__all__"]:
        if inspect.isfunction(namespace[name]):
            namespace[name] = create_argument_converter(load)(namespace[name])
            namespace[name].__module__ = namespace["__name__"]  # For pickle.


def create_argument_converter[**P, T](load: Load) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that converts each argument to its parameter's annotated type."""

    def wrap_function(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)

        @wraps(function)
        def call_with_converted(*arguments: P.args, **options: P.kwargs) -> T:
            call = signature.bind(*arguments, **options)
            for name, value in call.arguments.items():
                call.arguments[name] = _convert_argument(signature.parameters[name], value, load)
            return function(*call.args, **call.kwargs)

        return call_with_converted

    return wrap_function


def _convert_argument(parameter: inspect.Parameter, argument: object, load: Load) -> object:
    """Convert `argument` to the parameter's annotated type, or raise `UsageError`."""
    annotation = parameter.annotation
    if parameter.kind is parameter.VAR_POSITIONAL:
        annotation = GenericAlias(Sequence, annotation)
    value = _to_builtins(argument)
    for candidate in (value, [value]):  # A scalar is accepted as a list of one.
        with suppress(msgspec.ValidationError):
            return _convert_value(candidate, annotation, load)
    text = " ".join(reprlib.repr(argument).split())
    raise UsageError(parameter.name, f"cannot be {text}", f"Give {_describe_type(annotation)}.")


def _to_builtins(value: Any) -> Any:
    """Convert NumPy values and any collection to built-in numbers, lists and dictionaries."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_builtins(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_to_builtins(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _convert_value(value: Any, annotation: Any, load: Load) -> Any:
    """Validate with msgspec, which supports no union that contains `Profile`."""
    if isinstance(annotation, TypeAliasType):
        return _convert_value(value, annotation.__value__, load)
    if annotation is Nanoseconds and isinstance(value, float) and math.isfinite(value):
        return round(value)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated and isinstance(arguments[1], Loader):
        return _convert_value(value, arguments[0], arguments[1].load)
    if origin in (Union, UnionType):
        for member in arguments[:-1]:
            with suppress(msgspec.ValidationError):
                return _convert_value(value, member, load)
        return _convert_value(value, arguments[-1], load)
    if origin in (Sequence, Iterable):
        return [_convert_value(item, arguments[0], load) for item in msgspec.convert(value, list)]
    if annotation is Profile and isinstance(value, str | os.PathLike):
        return load(value)
    return msgspec.convert(value, origin if origin is os.PathLike else annotation)


def _describe_type(annotation: Any) -> str:
    """Describe `annotation` in words, for an error message."""
    if isinstance(annotation, TypeAliasType):
        return _describe_type(annotation.__value__)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _describe_type(arguments[0])
    if origin in (Union, UnionType):
        return ", or ".join(dict.fromkeys(map(_describe_type, arguments)))
    if origin in (Sequence, Iterable, list) and arguments:
        return f"a list in which each item is {_describe_type(arguments[0])}"
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    return _TYPE_NAMES.get(origin) or f"a {getattr(origin, '__name__', origin)}"
