"""PyTorch's profiler: the trace-event JSON that its Kineto library writes."""
