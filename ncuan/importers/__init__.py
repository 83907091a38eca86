"""One reader per format of counters."""
