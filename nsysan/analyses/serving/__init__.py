"""Prefill and decode times of an inference server."""
