"""Comparison of runs, and the statistics behind the CI gate."""
