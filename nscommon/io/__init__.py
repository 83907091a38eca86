"""What every importer needs: opening files, decoding text, and reading printed numbers."""
