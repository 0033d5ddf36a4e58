"""The site's tables and figures, from made-up results and from the committed ones."""

import json

import pytest
from support import ROOT

from structops._bench import page
from structops._bench.table import cases_of
from structops.runtime.toolchain import families


def case(table, label, **seconds):
    times = {name: {"seconds": value, "spread": 0.1} for name, value in seconds.items()}
    return {"chapter": "toy", "table": table, "label": label, "times": times, "headline": True}


@pytest.fixture
def file(tmp_path):
    cases = [
        case("f, forward", "small", structops=2, torch=1, clone=0.5),
        case("f, forward", "large", structops=1, torch=8, loop=20, clone=0.5),
        case("f, forward + backward", "large", structops=1, torch=3),
        case("g, forward", "other", structops=1, torch=5) | {"chapter": "other"},
    ]
    (tmp_path / "results.json").write_text(json.dumps({"cases": cases}))
    return tmp_path / "results.json"


def test_a_table_joins_the_modes_and_marks_only_losses(file):
    rows = [[x.replace("\xa0", " ") for x in row] for row in page.table(page.read(file, "toy"))]
    assert rows[2:] == [
        ["small", "2 s ±5%, **torch 0.50×**, clone 0.25×", ""],
        ["large", "1 s ±5%, torch 8.0×, loop 20×, clone 0.50×", "1 s ±5%, torch 3.0×"],
    ]


def test_a_figure_shows_the_fastest_peer_and_no_yardstick(file):
    (ax,) = page.figure(page.read(file, "toy")).axes
    assert [list(line.get_xdata()) for line in ax.lines] == [[0.5, 8], [3]]


def test_headlines_give_the_range_over_each_peer(file):
    assert page.headlines(file, "toy").splitlines()[2:] == [
        "| f | `torch` | 0.50× to 8.0× | 3.0× |",
        "| f | `loop` | 20× |  |",
    ]


def test_headlines_have_no_empty_column(file):
    assert page.headlines(file, "other").splitlines()[::2] == [
        "| Speed-up on a CPU | Over | Forward |",
        "| g | `torch` | 5.0× |",
    ]


def test_the_committed_results_are_of_cases_that_exist():
    results = json.loads((ROOT / "nbs/benchmarks.json").read_text(encoding="utf-8"))
    defined = {(c.chapter, c.table, c.label) for name in families() for c in cases_of(name)}
    pytest.importorskip("peft")
    assert {(c["chapter"], c["table"], c["label"]) for c in results["cases"]} <= defined
