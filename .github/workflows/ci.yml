# Checks a pull request. The other workflows call it for main and for tags.
name: CI

on:
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's libraries
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: quarto-dev/quarto-actions/setup@v2
        with:
          version: 1.9.38
      - run: bash .ci/run
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _docs

  derivation:
    strategy:
      matrix:
        system: [macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    env:
      STRUCTOPS_BACKEND: torch
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install .
      - run: structops check
