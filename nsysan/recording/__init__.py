"""Runs an unedited program, and records its steps. `injected/` is the code that runs inside it."""
