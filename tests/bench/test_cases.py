"""The families' benchmark cases: their contenders run, and do the same work."""

from functools import partial

import pytest
import torch

from structops._bench import butterfly, gp
from structops._bench.case import TRAINING, Case
from structops._bench.report import tables
from structops._bench.run import run_case
from structops._bench.table import cases_of
from structops.runtime.toolchain import families


def find(family, table, label):
    return next(c for c in cases_of(family) if c.table.startswith(table) and c.label == label)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("family", families())
def test_a_family_has_distinct_cases_for_each_device(family, device):
    cases = cases_of(family, device)
    assert {case.device for case in cases} <= {device}
    assert len({(case.table, case.label) for case in cases}) == len(cases)


@pytest.mark.parametrize(
    ("family", "table", "label", "peers"),
    [
        ("spectral", "Spectral, (256", "top_eigh", {"torch"}),
        ("interpolation", "Interpolation", "Wᵀ, 4 taps", {"CSR"}),
        ("recurrent", "Recurrent", "(100, 8, 64), VarSkipGRU", {"loop", "torch"}),
        ("vecchia", "vecchia_conditional, forward", "(2000, 2, 60)", {"derivation"}),
        ("affine", "warp, forward", "(1, 1, 128, 128, 128), displaced", {"torch"}),
        ("affine", "baddbmm", "(10000, 4, 4, 4)", {"torch"}),
    ],
)
def test_a_case_is_checked_and_timed(family, table, label, peers):
    assert set(run_case(find(family, table, label), quick=True)["times"]) == {"structops", *peers}


@pytest.mark.parametrize(
    ("table", "label", "atol"),
    [
        ("Growth", "factor (256, 1024)", 1e-4),
        ("hadamard_transform", "(256, 4096)", 1e-3),
        ("ks_multiply", "(64, 4, 4, 2)", 1e-3),
    ],
)
def test_the_butterfly_peers_agree(table, label, atol):
    case = find("butterfly", table, label)
    contenders = case.contenders()
    expected = [contenders[name]() for name in case.agree]
    assert expected
    for each in expected:
        torch.testing.assert_close(contenders["structops"](), each, atol=atol, rtol=1e-4)


def test_monarch_and_its_dense_peer_have_one_gradient():
    contenders = butterfly._monarch(TRAINING, "cpu", 5, 30, 50)
    torch.testing.assert_close(contenders["structops"]()[0], contenders["nn.Linear"]()[0])


@pytest.mark.filterwarnings("ignore:Sparse invariant")  # from the stock operator
def test_both_gaussian_processes_have_one_loss():
    pytest.importorskip("gpytorch")
    steps = gp._training_step(partial(gp.line, 500))
    assert abs(steps["structops"]() - steps["stock"]()) < 0.01


def test_the_terrain_is_split_in_two():
    (x, y), (_, others) = gp.terrain(1000)
    assert x.shape == (1000, 2) and len(y) + len(others) == 344 * 403


def test_without_a_compiler_the_compiled_peer_is_left_out(monkeypatch, tmp_path):
    contenders = {"structops": partial(torch.ones, 3), "compiled": partial(torch.ones, 3)}
    case = Case("toy", "small", contenders.copy, rounds=3)
    assert set(run_case(case)["times"]) == {"structops", "compiled"}
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert set(run_case(case)["times"]) == {"structops"}


def test_cases_of_one_table_may_have_different_peers():
    def result(peer, **more):
        times = {"structops": {"seconds": 1, "spread": 0}, peer: {"seconds": 2, "spread": 0}}
        return {"table": "toy", "label": peer, "times": times, **more}

    cases = [result("a", errors={"a": 0.5}), result("b", memory=3)]
    heading, first, second = tables({"cases": cases, "start_up": {}})["toy"]
    assert heading[2:] == ["a", "b", "memory", "error of a"]
    assert [list(map(bool, row[2:])) for row in (first, second)] == [[1, 0, 0, 1], [0, 1, 1, 0]]
