"""Code that runs inside the user's program, where nsysan is usually not installed.

The launcher copies this directory onto `PYTHONPATH` as `_nsysan_injected`. It therefore uses
relative imports, imports only the standard library and the program's own PyTorch, and supports
Python 3.10. It communicates with the launcher through the JSON files in `protocol.py`.
"""
