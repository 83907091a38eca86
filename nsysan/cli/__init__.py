"""The `nsysan` command. Nothing here imports pandas, so that `--help` is instant."""

from nsysan.cli.application import app, main

__all__ = ["app", "main"]
