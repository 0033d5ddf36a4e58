"""Timing, memory, the roofline, the sweep and the report."""

import pytest
import torch
from support import sample

import structops
from structops._bench import report
from structops._bench.case import FORWARD, TRAINING, Case, work
from structops._bench.fresh import peak_bytes
from structops._bench.roofline import _register_loop, demands, roofline
from structops._bench.run import run_case
from structops._bench.sweep import growth, is_slower, timed_points
from structops._bench.table import cases_of
from structops._bench.timing import race
from structops._testing.rows import Source
from structops._testing.table import OPERATORS, rows_of


def test_a_training_step_gives_the_output_and_the_gradient():
    y, d_x = work(TRAINING, torch.sin, torch.zeros(3))()
    assert not y.any() and d_x.equal(Source(seed=2).randn(3))


def test_contenders_take_turns_that_start_with_an_untimed_call():
    order = []
    race({name: lambda name=name: order.append(name) for name in "ab"}, rounds=2, turn=0)
    assert "".join(order) == "aabb" * 3


def test_a_peer_with_another_result_is_refused():
    x = torch.ones(9)
    honest = Case("toy", "1", lambda: {"structops": x.clone, "peer": x.abs}, agree=("peer",))
    assert set(run_case(honest, quick=True)["times"]) == {"structops", "peer"}
    cheat = Case("toy", "2", lambda: {"structops": x.clone, "peer": x.neg}, agree=("peer",))
    with pytest.raises(RuntimeError, match="peer differs"):
        run_case(cheat)


def test_a_training_step_takes_at_least_its_output_and_its_inputs_gradient():
    cases = cases_of("butterfly")
    index = next(i for i, case in enumerate(cases) if case.label == "factor (2560, 1024)")
    peak = peak_bytes("butterfly", index)
    if peak is None:
        pytest.skip("peak memory is read from /proc")
    assert peak > 1.9 * cases[index].input_bytes


def test_the_meter_counts_arguments_and_results_but_nothing_between():
    x, twiddle = torch.ones(10, 1, 8), torch.ones(1, 1, 3, 4, 2, 2)
    moved = 4 * (80 + 48 + 80)
    assert demands(lambda: structops.butterfly_multiply(twiddle, 2 * x)) == (moved, 480)
    matrix = torch.ones(5, 5, dtype=torch.float64)
    assert demands(lambda: (matrix @ matrix.T).sum()) == (8 * (25 + 1), 2 * 125)


@pytest.mark.parametrize("row", OPERATORS, ids=lambda row: row.title)
def test_the_meter_knows_every_operator(row):
    args = sample(row, torch.float32, largest=8)
    assert demands(work(TRAINING if row.has_backward else FORWARD, row.function, *args))[0] > 0


def test_the_machines_limits_are_measured():
    x, twiddle = torch.ones(10, 1, 8), torch.ones(1, 1, 3, 4, 2, 2)
    bounds = roofline(lambda: structops.butterfly_multiply(twiddle, x), "cpu")
    assert bounds["memory"] > 0 and bounds["arithmetic"] > 0 and _register_loop(1, 10**6) > 0


def test_the_sweep_varies_the_batch():
    (row,) = rows_of("piecewise")
    first, second = timed_points(row, 2)
    assert (first["shapes"][0][0], second["shapes"][0][0]) == (1, 1000)
    assert set(first["seconds"]) == {"structops", "derivation"}
    assert len(growth(row, usual=2**16)["seconds"]) == 2


def test_slower_means_by_a_quarter_and_by_25_microseconds():
    assert is_slower({"structops": 1.3e-3, "torch": 1e-3})
    assert not is_slower({"structops": 30e-6, "torch": 5e-6})


def test_a_table_has_our_time_and_each_peers_multiple_of_it():
    times = {"structops": {"seconds": 1e-4, "spread": 0.1}, "dense": {"seconds": 2e-3, "spread": 0}}
    case = {"table": "A toy", "label": "(8, 8)", "times": times}
    assert report.tables({"cases": [case], "start_up": {}}) == {
        "A toy": [["Size", "structops", "dense"], ["(8, 8)", "100 µs ±5%", "20×"]]
    }
