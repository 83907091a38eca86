"""The disk cache: exports of reports, and the tables of large profiles."""
