"""Predicted step times after user-specified changes."""
