"""GPU utilization."""
