"""The profiler of JAX and XLA: `.xplane.pb` files, and the JSON that is exported from them."""
