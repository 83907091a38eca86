"""Tries changes on an unedited program, and keeps those that are faster with the same results."""
