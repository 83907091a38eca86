# The hooks use the tools in .venv, so they have the versions in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: import-linter
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
