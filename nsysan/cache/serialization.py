"""Serializes a value as one Arrow file, whose arrays are memory-mapped when it is read.

The file has one row, with a list for each array. The rest of the value is MessagePack in the file's
metadata, and is decoded by its declared type, so reading a file never runs code.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, cast

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

_VALUE, _CHECKSUM = b"value", b"checksum"


class CorruptEntryError(Exception):
    """A file's content differs from what was written."""


def write_value(value: object, file: IO[bytes]) -> None:
    """Serialize dataclasses and containers of plain values, flat arrays, series and frames."""
    arrays: list[NDArray[Any]] = []

    def encode_item(item: Any) -> object:
        if isinstance(item, np.ndarray) and len(item) > 1 and item.strides == (0,):
            return ("repeated", item[:1].copy(), len(item))
        if isinstance(item, np.ndarray):
            arrays.append(np.ascontiguousarray(item).view(np.uint8))
            return ("array", len(arrays) - 1, item.dtype.str)
        return _encode_pandas(item)

    packed = msgspec.msgpack.encode(value, enc_hook=encode_item)
    lists = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
    batch = pa.record_batch(
        lists,
        names=list(map(str, range(len(lists)))),
        metadata={_VALUE: packed, _CHECKSUM: _compute_checksum(packed, arrays)},
    )
    with pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def read_value(path: Path, value_type: Any) -> Any:
    """Deserialize the file at `path` as `value_type`. The arrays are read-only."""
    try:
        with pa.memory_map(bytes(path)) as file:
            batch = pa.ipc.open_file(file).get_batch(0)
        batch.validate(full=True)
        arrays = [column.values.to_numpy() for column in batch.columns]
        packed = batch.schema.metadata[_VALUE]
        is_intact = batch.schema.metadata[_CHECKSUM] == _compute_checksum(packed, arrays)
    except (pa.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptEntryError from error
    if not is_intact:
        raise CorruptEntryError
    return msgspec.msgpack.decode(
        packed, type=value_type, dec_hook=lambda _, parts: _decode_parts(parts, arrays)
    )


def _compute_checksum(packed: bytes, arrays: Sequence[NDArray[Any]]) -> bytes:
    """Checksum a value. Arrays are summed as 64-bit words, which is ten times as fast as a CRC."""
    checksum = zlib.crc32(packed)
    for array in arrays:
        aligned_length = len(array) // 8 * 8
        summary = (
            array[:aligned_length].view(np.uint64).sum().tobytes()
            + array[aligned_length:].tobytes()
        )
        checksum = zlib.crc32(summary + len(array).to_bytes(8), checksum)
    return b"%08x" % checksum


def _encode_pandas(item: Any) -> object:
    """Encode a type that MessagePack lacks as a tag and simpler parts."""
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, pd.DataFrame):
        return ("frame", item.index, [(name, _encode_values(item[name])) for name in item.columns])
    if isinstance(item, pd.Series):
        return ("series", item.index, _encode_values(item))
    if isinstance(item, pd.RangeIndex):
        return ("range", item.start, item.stop, item.step)
    if isinstance(item, pd.Index) and item.nlevels == 1:
        return ("index", _encode_values(item), item.name)
    raise TypeError(f"a {type(item).__name__} cannot be cached")


def _encode_values(column: Any) -> object:
    """Return a numeric column as an array, and any other as a tagged tuple."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    array = column.array
    if isinstance(array, pd.Categorical):
        return ("category", array.codes, array.categories)
    if isinstance(array, pd.arrays.IntegerArray | pd.arrays.BooleanArray):
        return ("nullable", column.to_numpy(column.dtype.numpy_dtype, na_value=0), array.isna())
    return ("objects", [None if item is pd.NA else item for item in column], str(column.dtype))


def _decode_parts(parts: Any, arrays: Sequence[NDArray[Any]]) -> Any:
    """Rebuild a NumPy or pandas value from its tagged `parts` and the `arrays`."""

    def decode_part(part: Any) -> Any:
        return _decode_parts(part, arrays)

    def build_series(index: Any, values: Any) -> Any:
        return pd.Series(values, index, values.dtype, copy=False)

    match parts:
        case "array", number, dtype:
            return arrays[number].view(dtype)
        case "repeated", value, count:
            return np.broadcast_to(decode_part(value), count)
        case "frame", labels, columns:
            index = decode_part(labels)
            named = {name: build_series(index, decode_part(values)) for name, values in columns}
            return pd.DataFrame(named, index, copy=False)
        case "series", labels, values:
            return build_series(decode_part(labels), decode_part(values))
        case "range", start, stop, step:
            return pd.RangeIndex(start, stop, step)
        case "index", stored, name:
            return pd.Index(values := decode_part(stored), values.dtype, name=name)
        case "category", codes, categories:
            return pd.Categorical.from_codes(
                decode_part(codes), decode_part(categories), validate=False
            )
        case "nullable", stored, missing:
            is_flag = (values := decode_part(stored)).dtype == bool
            return cast(Any, pd.arrays.BooleanArray if is_flag else pd.arrays.IntegerArray)(
                values, decode_part(missing)
            )
        case "objects", values, dtype:
            return pd.Series(values, dtype=dtype).values
    raise CorruptEntryError
