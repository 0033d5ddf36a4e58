# Publishes a tag such as v0.1.0. PyPI must trust this file, with the environment `pypi`.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  linux:
    runs-on: ubuntu-24.04
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's libraries
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: make dist test-dist
      - name: The tag is the package's version
        run: test -f "dist/structops-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: dist-linux
          path: dist

  macos:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make dist MACHINES=arm64
      - name: It works with no compiler
        working-directory: dist
        run: pip install ./*arm64.whl && CXX=false STRUCTOPS_BACKEND=native structops check
      - uses: actions/upload-artifact@v7
        with:
          name: dist-macos
          path: dist/*arm64.whl

  publish:
    needs: [ci, linux, macos]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
