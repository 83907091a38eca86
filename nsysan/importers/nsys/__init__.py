"""Nsight Systems: SQLite exports, and reports that an installed nsys exports."""
