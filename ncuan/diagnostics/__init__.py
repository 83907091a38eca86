"""The rules that diagnose a kernel launch."""
