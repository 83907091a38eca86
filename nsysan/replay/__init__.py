"""Replays a recorded run as a dependency graph, to predict the effect of edits."""
