"""Readers that turn each supported file format into a `Profile`."""

from nsysan.importers.loader import load

__all__ = ["load"]
