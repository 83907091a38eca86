"""NVTX ranges: their names, their domains, and the payloads that NCCL gives its own."""

import re
from functools import partial

import numpy as np
import pandas as pd

from nscommon.io.sqlite import NULL, Database
from nsysan.importers.columns import to_categorical
from nsysan.importers.nsys.identifiers import ID_BITS, ID_MASK, map_pid, map_tid
from nsysan.importers.tables import (
    ColumnMapping,
    Int64Array,
    TableMapping,
    map_enum,
    to_nullable_ids,
)

# Types 70 and 71 are the same two kinds of range, imported from an NVTXT file.
_RANGE_STYLES = {59: "push_pop", 60: "start_end", 70: "push_pop", 71: "start_end"}
_DOMAIN_CREATED = 75


def map_nvtx_ranges(database: Database) -> TableMapping:
    def resolve_names(text_ids: Int64Array, texts: pd.Categorical | None = None) -> pd.Categorical:
        # A name is either registered, or inline. Inline ones are given negative ids.
        inline = [] if texts is None else list(texts.categories)
        ids = text_ids
        if texts is not None:
            # The oldest exports have no NULLs, so an inline name wins over a text id of 0.
            is_inline = np.array([bool(text) for text in inline], bool)[texts.codes]
            ids = np.where(is_inline, ~texts.codes.astype(np.int64), text_ids)

        def lookup_names(ids: list[int]) -> dict[int, str]:
            strings = database.read_strings("StringIds", "id", [i for i in ids if i >= 0])
            strings |= {~code: text.decode("utf-8", "replace") for code, text in enumerate(inline)}
            return {i: strings.get(i) or "(unnamed)" for i in ids}

        return to_categorical(ids, lookup_names)

    columns = database.get_columns("NVTX_EVENTS")
    fields = {
        "pid": map_pid("globalTid"),
        "tid": map_tid("globalTid"),
        "end_tid": map_tid("endGlobalTid"),
        "name": ColumnMapping(resolve_names, ("textId",), ("text",) if "text" in columns else ()),
        "domain": ColumnMapping(partial(_resolve_domains, database), ("domainId", "globalTid")),
        "style": map_enum("eventType", _RANGE_STYLES),
    }
    if "jsonText" in columns:
        fields |= {
            "message_bytes": _map_payload_integer("Message size [bytes]"),
            "communicator": ColumnMapping(_parse_communicators, (), ("jsonText",)),
            "communicator_rank": _map_payload_integer("Rank", small=True),
            "communicator_size": _map_payload_integer("No. of ranks", small=True),
            "peer": _map_payload_integer("Peer rank", small=True),
        }
    is_range = f"eventType IN {tuple(_RANGE_STYLES)}" if "eventType" in columns else "1"
    return TableMapping("NVTX_EVENTS", fields, is_range)


def _resolve_domains(
    database: Database, domain_ids: Int64Array, threads: Int64Array
) -> pd.Categorical:
    """Return each range's NVTX domain name or "domain N"; NA for the default one."""

    # Each process numbers its own domains. The default domain, 0, has no name.
    def lookup_names(keys: list[int]) -> dict[int, str | None]:
        names = {}
        if {"text", "eventType"} <= database.get_columns("NVTX_EVENTS") and any(keys):
            created = database.run_query(
                f"SELECT domainId << {ID_BITS} | (globalTid >> {ID_BITS} & {ID_MASK}), "
                f"CAST(text AS TEXT) FROM NVTX_EVENTS WHERE eventType = {_DOMAIN_CREATED}"
            )
            names = dict(created)
        return {key: names.get(key) or f"domain {key >> ID_BITS}" for key in keys if key}

    keys = domain_ids << ID_BITS | (threads >> ID_BITS & ID_MASK)
    return to_categorical(np.where(domain_ids > 0, keys, 0), lookup_names)


def _parse_payload_values(payloads: pd.Categorical, key: str) -> list[int | None]:
    """Return the integer under `key` in each distinct JSON payload. Some versions quote it."""
    entry = re.compile(rb'"%b"\s*:\s*"?(\d{1,20})\b' % re.escape(key.encode()))
    return [
        int(match[1]) if (match := entry.search(text)) else None for text in payloads.categories
    ]


def _map_payload_integer(key: str, *, small: bool = False) -> ColumnMapping:
    """Return a mapping that reads the integer `key` from each JSON payload."""

    def convert_payloads(payloads: pd.Categorical) -> pd.arrays.IntegerArray:
        values = [
            NULL if n is None or n >= 2**63 else n for n in _parse_payload_values(payloads, key)
        ]
        return to_nullable_ids(np.array(values, np.int64)[payloads.codes], small=small)

    return ColumnMapping(convert_payloads, (), ("jsonText",))


def _parse_communicators(payloads: pd.Categorical) -> pd.Categorical:
    """Return each payload's NCCL communicator ID as 16 hexadecimal digits."""
    # The id is a hash that all ranks share. It needs 64 unsigned bits, so it is kept as text.
    hashes = _parse_payload_values(payloads, "NCCL communicator ID")
    names = {code: f"{value:016x}" for code, value in enumerate(hashes) if value is not None}
    return to_categorical(payloads.codes.astype(np.int64), lambda _: names)
