"""PyTorch's operators, from its own traces or from the NVTX ranges that it gives nsys."""
