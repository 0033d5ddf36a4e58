"""Cubic weights up to the grid's edges, and their statistics."""

import math
from functools import reduce

import pytest
import torch
from emulation import emulated
from support import assert_agree, deterministic, kernels_run_by, threads
from torch.testing import assert_close

import structops
from structops import cubic_interpolation, interp_matmul
from structops.interpolation.statistics import band_indices, cubic_statistics
from structops.tools.check import differentiate
from structops.tools.interpolation_rows import dense, keys_matrix
from structops.tools.rows import Source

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
