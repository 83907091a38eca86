"""GPU idle time: its causes, and the ranges that the host was in."""
