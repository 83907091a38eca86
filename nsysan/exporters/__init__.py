"""Writing a profile out for other tools. The name `export` is taken by the function."""
