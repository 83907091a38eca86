"""Why does a CUDA event timer differ from the trace?"""
