"""The notebooks read as a book."""

import ast
import json

import pytest
from support import ROOT

CHAPTERS = sorted({path.parent for path in (ROOT / "nbs").glob("*/*.ipynb")})


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.name)
def test_a_chapter_opens_with_an_overview_and_has_one_order(chapter):
    names = sorted(path.stem for path in chapter.glob("*.ipynb"))
    assert names[0] == "00_overview"
    assert len({int(name[:2]) for name in names}) == len(names)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.name)
def test_only_a_class_fills_more_than_50_lines_of_a_cell(chapter):
    for path in chapter.glob("*.ipynb"):
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
            if cell["cell_type"] == "code" and len(cell["source"]) > 50:
                kinds = [type(node) for node in ast.parse("".join(cell["source"])).body]
                assert kinds == [ast.ClassDef], f"split the long cell in {path.name}"
