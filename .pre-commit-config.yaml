# The Makefile's own tools, at the versions that CI uses. Turn it on with `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: export
        name: clean and export the notebooks
        entry: make export
        language: system
        pass_filenames: false
      - id: lint
        name: ruff, clang-format and mypy
        entry: make lint
        language: system
        pass_filenames: false
