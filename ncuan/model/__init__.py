"""Quantities derived from a counter profile, which the analyses share."""
