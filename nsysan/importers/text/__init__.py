"""Text and CSV: the GPU traces and summaries of nsys and nvprof, and printed timings."""
