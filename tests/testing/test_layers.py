"""Imports go one way: the library, then `_testing`, `_bench` and `_cli`."""

import ast

import pytest
from support import ROOT

PACKAGE = ROOT / "structops"
LAYERS = ["_testing", "_bench", "_cli"]


def imported_words(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [getattr(node, "module", None) or "", *(a.name for a in node.names)]:
                yield from name.split(".")


@pytest.mark.parametrize("layer", LAYERS)
def test_only_later_layers_import(layer):
    tops = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if layer in imported_words(path)
    }
    assert layer in tops and tops <= {*LAYERS[LAYERS.index(layer) :], "__main__.py"}
