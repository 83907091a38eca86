"""The optimizations that can shorten a step: a registry, and one rule per file in `rules/`."""
