"""`affine_grid` against torch's, and the legacy convention against its formula."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, assert_agree, needs_jit, threads

from structops import affine_grid
from structops._testing.check import compare, differentiate
from structops._testing.rows import Source
from structops.nn import LegacyAffineGrid

SIZES = [(1, 1), (1, 9), (9, 1), (17, 33), (2, 1100), (1, 1, 1), (3, 1, 5), (4, 19, 6)]


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore:Since version 1.3.0", "ignore:Default grid_sample")
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("corners", [False, True, None])
def test_it_is_torchs(sizes, corners, device):
    theta = Source(torch.float64, device=device).randn(3, len(sizes), len(sizes) + 1)
    args = theta, torch.Size([3, 2, *sizes]), corners
    found, grads = differentiate(affine_grid, args)
    assert_agree(found, differentiate(F.affine_grid, args, grads)[0])


@pytest.mark.fuzz
@pytest.mark.parametrize("sizes", [(1000, 1000), (1, 10**6), (10**6, 1), (3, 77, 301)], ids=str)
def test_one_large_grid_on_several_threads_stays_accurate(sizes):
    args = Source().randn(1, len(sizes), len(sizes) + 1), sizes, False, 1.0
    with threads(3):
        assert compare(ROWS["affine_grid"], args).share <= 1
        theta = args[0].requires_grad_()
        grid = ROWS["affine_grid"].function(*args)
        (grad,) = torch.autograd.grad(grid, theta, torch.full_like(grid, 0.1))
    assert_agree(grad[..., -1] / math.prod(sizes), torch.full((1, len(sizes)), 0.1), 1e-6)


def test_grad_scale_under_every_way_to_differentiate(each_backend):
    theta = Source(torch.float64).randn(2, 2, 3)

    def f(theta, scale=0.25):
        return affine_grid(theta, (2, 1, 3, 4), grad_scale=scale)

    plain = torch.func.jacrev(partial(f, scale=1.0))(theta)
    compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
    for found in torch.func.jacrev(f)(theta), torch.func.jacfwd(f)(theta):
        assert_agree(found, 0.25 * plain)
    for function, scale in (f, 0.25), (compiled, 0.25), (partial(f, scale=0), 0):
        assert_agree(torch.autograd.functional.jacobian(function, theta), scale * plain)
        assert function(theta).equal(f(theta, 1.0))


def test_columns_stay_apart_under_autocast(device):
    with torch.autocast(device, dtype=torch.bfloat16):
        theta = torch.eye(2, device=device) @ torch.eye(2, 3, device=device)
        grids = affine_grid(theta[None], (1, 1, 1, 1024)), LegacyAffineGrid(1, 1024)(theta).flip(-1)
    assert theta.dtype == torch.bfloat16
    for grid in grids:
        assert grid.dtype == torch.float32 and len(grid[..., 0].unique()) == 1024


@needs_jit
def test_a_trace():
    def warp(image, theta):
        return F.grid_sample(image, affine_grid(theta, image.size()), align_corners=False)

    args = torch.randn(2, 1, 5, 6), torch.randn(2, 2, 3)
    with pytest.warns(Warning):  # that tracing is deprecated, and takes shapes for constants
        assert torch.jit.trace(warp, args)(*args).equal(warp(*args))


def test_only_theta_is_saved(each_backend):
    saved, theta = [], torch.ones(2, 2, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        affine_grid(theta, (2, 1, 50, 50))
    assert [x.shape for x in saved] == [theta.shape]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        *(({"size": size}, ValueError) for size in [(3, 1, 4, 4), (2, 4, 4), (2, 1, 4, 4, 4)]),
        *(({"size": size}, TypeError) for size in [(2, 1, 4.0, 4), 4, torch.ones(4)]),
        *(({"size": (2, 1, n, 2**17)}, ValueError) for n in (2**17 + 1, 2**62, 2**70)),
        ({"grad_scale": math.nan}, ValueError),
    ],
)
def test_bad_arguments(changes, error):
    with pytest.raises(error, match=f"^{next(iter(changes))} must .* got"):
        affine_grid(torch.ones(2, 2, 3), **{"size": (2, 1, 4, 4)} | changes)


@pytest.mark.parametrize(("height", "width"), [(49, 98), (103, 49), (1, 1)])
def test_the_legacy_formula(height, width, device):
    def formula(theta):
        rows = [
            [(-1 + 2 * i / height, -1 + 2 * j / width, 1) for j in range(width)]
            for i in range(height)
        ]
        return torch.einsum("bck,ijk->bijc", theta, theta.new_tensor(rows))

    args = (Source(torch.float64, device=device).randn(2, 2, 3),)
    found, grads = differentiate(LegacyAffineGrid(height, width, lr=0.1), args)
    grid, d_theta = differentiate(formula, args, grads)[0]
    assert_agree(found, [grid, 0.1 * d_theta])


def test_the_legacy_module():
    module, theta = LegacyAffineGrid(4, 5, 0.5), torch.randn(2, 2, 3)
    assert repr(module) == "LegacyAffineGrid(height=4, width=5, lr=0.5)" and not module.state_dict()
    for other in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert other(theta).equal(module(theta))
    for name, args in {
        "height": (0, 5),
        "width": (4, -1),
        "lr": (4, 5, math.inf),
        "height and width": (2**18, 2**17),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} must"):
            LegacyAffineGrid(*args)


@pytest.mark.huge
def test_offsets_past_2_to_the_31():
    theta = Source().randn(2**31 // (2 * 256 * 256) + 3, 2, 3).requires_grad_()

    def squares(theta):
        grid = affine_grid(theta, (len(theta), 1, 256, 256))
        return grid[-2:], torch.autograd.grad(grid, theta, grid.detach())[0][-2:]

    assert_agree(squares(theta), squares(theta[-2:]), 1e-6)
