# The project's own ruff, so that the hooks and `make lint` agree. `make lint` installs it.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .tools/bin/uv run ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .tools/bin/uv run ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
