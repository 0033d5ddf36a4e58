"""Cubic weights up to the grid's edges, and their statistics."""

import math
from functools import partial, reduce

import pytest
import torch
from emulation import emulated
from support import assert_agree, deterministic, kernels_run_by, threads
from torch.testing import assert_close

import structops
from structops import cubic_interpolation, interp_matmul
from structops._testing.check import differentiate
from structops._testing.interpolation import dense, keys_matrix
from structops._testing.rows import Source
from structops.interpolation.statistics import band_indices, cubic_statistics

AXES = [(-1, 2, 7), (0.1, 0.3, 4), (100, 105, 5), (0, 1, 4), (0, 2, 4)]


def grids_and_points(d, count=40, device="cpu"):
    """The first two points are opposite corners."""
    grids = [torch.linspace(*axis, dtype=torch.float64, device=device) for axis in AXES[:d]]
    low, high = (torch.stack([grid[end] for grid in grids]) for end in (0, -1))
    share = torch.special.ndtr(Source(torch.float64, device=device).randn(count, d))
    return grids, torch.cat([low[None], high[None], low.lerp(high, share)])


def written_out(grids, points):
    matrices = map(keys_matrix, grids, points.unbind(-1))
    return reduce(lambda a, b: (a[..., None] * b[..., None, :]).flatten(-2), matrices)


@pytest.mark.fuzz
@pytest.mark.parametrize("d", [1, 2, 3, 4, 5])
def test_it_is_keys_kernel_with_his_boundary_rule(d, device):
    grids, points = grids_and_points(d, 40 if d < 4 else 3, device)
    size = math.prod(map(len, grids))

    def ours(points):
        indices, values = cubic_interpolation(grids, points)
        return values.new_zeros(len(points), size).scatter_add(1, indices, values)

    found, grads = differentiate(ours, (points,))
    assert_agree(found, differentiate(lambda x: written_out(grids, x), (points,), grads)[0])


def test_a_product_of_parabolas_is_reproduced_with_the_first_axis_slowest(device):
    def function(x):
        return (x[:, 0] ** 2 - x[:, 0]) * (1 + 3 * x[:, 1] ** 2)

    grids, points = grids_and_points(2, device=device)
    found = interp_matmul(
        *cubic_interpolation(grids, points), function(torch.cartesian_prod(*grids))
    )
    assert_agree(found, function(points))


def test_a_long_axis_costs_float32_no_digits(device):
    grid = torch.linspace(0, 1, 100_001, device=device)
    x = Source(device=device).randn(50, 1).sigmoid()
    assert_close(
        cubic_interpolation([grid], x)[1], cubic_interpolation([grid], x.double())[1].float()
    )


@pytest.mark.parametrize("bad", [0.31, 0.09, math.nan])
def test_a_point_off_the_grid_names_the_axis_and_its_range(bad, each_backend):
    grids, points = grids_and_points(2)
    points[7, 1] = bad
    with pytest.raises(
        ValueError, match=rf"^points must be between 0.1 and 0.3 on axis 1, got {bad}"
    ):
        cubic_interpolation(grids, points)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        torch.func.vmap(lambda x: cubic_interpolation(grids, x))(points)


def test_a_float32_point_on_the_end_of_a_float64_grid_is_inside():
    grids, points = grids_and_points(2)
    assert_close(cubic_interpolation(grids, points[:2].float())[1].amax(1), torch.ones(2))


@pytest.mark.parametrize(
    ("offset", "cell"), [(1.7e9 + 17.3, 1000), (5e6 + 0.2, 3), (-5e6 - 0.2, 3), (0, 1e-30)]
)
def test_float32_points_do_not_round_a_float64_grid(offset, cell, device):
    nodes = torch.arange(20, dtype=torch.float64, device=device)
    share = Source(torch.float64, device=device).randn(50, 1).sigmoid()
    x = (offset + cell * (1 + 17 * share)).float()

    def weights(grid, x):
        return dense(*cubic_interpolation([grid], x), 20).float()

    found, grads = differentiate(partial(weights, offset + cell * nodes), (x,))
    clean = (x.double() - offset) / cell
    W, slope = differentiate(partial(weights, nodes), (clean,), grads)[0]
    assert_agree([found[0], found[1].double() * cell], [W, slope], 2e-6)


def test_a_rounded_end_takes_the_end_node(device):
    grid = 1.7e9 + torch.linspace(17, 1000, 20, dtype=torch.float64, device=device)
    W = dense(*cubic_interpolation([grid], grid[[0, -1], None].float()), 20)
    assert_agree(W, torch.eye(20, device=device)[[0, -1]], 1e-6)


UNEVEN = {
    "timestamps with a gap": 1.7e9 + torch.tensor([0, 1, 2, 3, 5, 6.0], dtype=torch.float64),
    "timestamps with jitter": 1.7e9 + torch.tensor([0, 1, 2.005, 3, 4], dtype=torch.float64),
    "northings with a gap": 5e6 + torch.tensor([0, 1, 2, 3, 5, 6.0]),
    "steps that float32 cannot hold": torch.linspace(1e6, 1e6 + 10, 101),
    "steps that bfloat16 cannot hold": torch.linspace(0, 1, 100).bfloat16(),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_an_uneven_grid_is_refused_wherever_it_lies(name, each_backend):
    grid = UNEVEN[name]
    with pytest.raises(ValueError, match=r"^grids\[0\] must increase in even steps"):
        cubic_interpolation([grid], grid[1:3, None])


def test_grids_that_are_only_rounded_are_accepted(device):
    fine = torch.linspace(1000, 1001, 100, device=device)
    coarse = torch.linspace(0, 1, 10, device=device)
    for grid in fine, fine.double(), coarse.half(), coarse.bfloat16():
        W = dense(*cubic_interpolation([grid], grid[:, None].float()), len(grid))
        assert (W.diagonal() > 0.98).all()


def test_a_timestamp_off_the_grid_is_named_in_full():
    grid = 1.7e9 + torch.arange(5, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"1700000000 and 1700000004 on axis 0, got 1700000004\.5"):
        cubic_interpolation([grid], grid[-1:] + 0.5)


def test_too_many_axes():
    with pytest.raises(ValueError, match=r"^grids must have at most 10 dimensions, got 16"):
        cubic_interpolation([torch.linspace(0, 1, 9)] * 16, torch.rand(2, 16))


def check_statistics(d, count, device="cpu"):
    grids, points = grids_and_points(d, count, device)
    y, sizes = Source(torch.float64, seed=1, device=device).randn(count + 2), [*map(len, grids)]
    sums, W = cubic_statistics(grids, points, y), written_out(grids, points)
    band = dense(band_indices(sizes, y.device), sums[:, :-2], len(sums))
    assert_agree([band, sums[:, -2], sums[:, -1].sum()], [W.T @ W, W.T @ y, y @ y])


@pytest.mark.fuzz
@pytest.mark.parametrize("d", [1, 2, 3])
def test_statistics(d, device):
    check_statistics(d, 30, device)


@pytest.mark.fuzz
@pytest.mark.parametrize("d", [1, 2, 3])
def test_statistics_from_several_threads(d):
    with threads(3):
        assert kernels_run_by(lambda: check_statistics(d, 9000)) == ["cubic_statistics"]


@pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "deterministic"])
@pytest.mark.parametrize("reverse", [False, True])
def test_emulated_statistics_over_several_copies(ordered, reverse):
    with (
        emulated("interpolation", reversed=reverse, most_blocks=2) as state,
        deterministic(ordered),
    ):
        check_statistics(1, 700)
        check_statistics(2, 30)
    assert (state.atomics == 0) == ordered


def test_statistics_of_float32_points_are_summed_in_float64(each_backend):
    x, y = torch.full((10**5, 1), 0.3), torch.full((10**5,), 0.1)
    with structops.backend(each_backend):
        sums = cubic_statistics([torch.linspace(0, 1, 5)], x, y)
    assert_close(sums[:, -2].sum(), y.double().sum(), rtol=1e-11, atol=0)
