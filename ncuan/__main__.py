"""`python -m ncuan`."""

from ncuan.cli import main

main()
