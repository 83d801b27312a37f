# The hooks use the tools in .venv-dev, so their versions are CI's. The first run makes that folder.
# scripts/lint also runs mypy and import-linter, which take too long for every commit.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: scripts/in-dev-env ruff check --fix --force-exclude
        language: system
        require_serial: true
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: scripts/in-dev-env ruff format --force-exclude
        language: system
        require_serial: true
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: scripts/in-dev-env clang-format -i
        language: system
        require_serial: true
        files: \.(c|cpp|cu|cuh|h)$
