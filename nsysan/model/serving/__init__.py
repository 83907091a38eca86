"""Inference servers: their iterations, phases and decodes."""
