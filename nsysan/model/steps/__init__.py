"""The program's main loop and its steps."""
