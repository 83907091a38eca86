"""A history of runs in a database. Only this package imports SQLAlchemy."""

from nsysan.history.api import add, baseline, list, remove, show

__all__ = ["add", "baseline", "list", "remove", "show"]
