"""CUDA events: their records, the calls that use them, and their order on streams."""
