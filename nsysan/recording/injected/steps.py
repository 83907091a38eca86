"""Finds step boundaries in the sequence of optimizer updates, batches and model calls."""

import time
from collections import Counter
from collections.abc import Callable, Hashable

_MAX_DISCOVERY_UPDATE_COUNT = 32
"""After this many updates, an optimizer that has not repeated is not part of the step."""
_MAX_DISCOVERY_S = 10
"""After this time, a DataLoader that yields no further batch is not part of the step."""


class StepDetector:
    """Calls `on_step` at each step boundary, with the name of the event source.

    A step is one period of the optimizers' updates. Without an optimizer it is one batch of the
    outermost DataLoader, or else one period of the top-level model calls.
    """

    def __init__(self, on_step: Callable[[str], None]) -> None:
        self._on_step = on_step
        self._optimizer_keys: set[Hashable] = set()
        self._updates: Counter[Hashable] = Counter()
        self._calls: Counter[Hashable] = Counter()
        self._boundary: tuple[str, Hashable] | None = None
        self._has_batch = self._has_call_since_batch = False
        self._first_call_s: float | None = None

    @property
    def source(self) -> str | None:
        """`optimizer`, `data_loader` or `model`; None until the step has been found."""
        return self._boundary[0] if self._boundary else None

    def add_optimizer(self, key: Hashable) -> None:
        self._optimizer_keys.add(key)
        if self.source != "optimizer":
            self._boundary = None

    def on_update(self, key: Hashable) -> None:
        if self.source != "optimizer":
            self._updates[key] += 1
            repeated = Counter({key: count for key, count in self._updates.items() if count > 1})
            is_overdue = max(self._updates.values()) >= _MAX_DISCOVERY_UPDATE_COUNT
            if self._optimizer_keys <= set(repeated) or is_overdue:
                self._boundary = "optimizer", _find_rarest(repeated)
        self._emit_if_boundary("optimizer", key)

    def on_batch(self) -> None:
        """Handle a request for a batch from the outermost DataLoader."""
        if self._has_batch and self._has_call_since_batch:
            if not self._boundary and not self._optimizer_keys:
                self._boundary = "data_loader", None
            self._emit_if_boundary("data_loader", None)
        self._has_batch, self._has_call_since_batch = True, False

    def on_model_call(self, key: Hashable, has_open_loader: bool) -> None:
        """Handle the start of a top-level model call."""
        self._has_call_since_batch = True
        if not self._boundary and not self._optimizer_keys:
            self._first_call_s = self._first_call_s or time.monotonic()
            self._calls[key] += 1
            is_overdue = time.monotonic() - self._first_call_s > _MAX_DISCOVERY_S
            repeated = Counter({key: count for key, count in self._calls.items() if count > 1})
            # Each model has repeated, or the others were only called during set-up.
            is_periodic = min(self._calls.values()) > 2 or (
                self._calls[key] >= _MAX_DISCOVERY_UPDATE_COUNT
            )
            if is_periodic and (is_overdue or not has_open_loader):
                self._boundary = "model", _find_rarest(repeated)
        self._emit_if_boundary("model", key)

    def _emit_if_boundary(self, source: str, key: Hashable) -> None:
        if self._boundary == (source, key):
            self._on_step(source)


def _find_rarest(counts: Counter[Hashable]) -> Hashable:
    """Return the key with the lowest count; among equals, the one that first occurred last."""
    return min(reversed(counts), key=counts.__getitem__)
