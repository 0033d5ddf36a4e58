"""`baddbmm` against torch's: every size, broadcasting, scales, and writing in place."""

import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch
from support import ROWS, assert_agree, kernels_run_by, threads

from structops import backend, baddbmm
from structops._testing.check import compare, differentiate
from structops._testing.rows import Source
from structops.runtime import loader


def by_matmul(C, A, B, beta=1, alpha=1):
    return beta * C + alpha * (A @ B)


def agree(ours, theirs, args, tolerance=1e-12):
    found, grads = differentiate(ours, args)
    assert_agree(found, differentiate(theirs, args, grads)[0], tolerance)


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", range(1, 33))
def test_every_width_and_remainder(dtype, n):
    randn = Source(dtype).randn
    for count, m, k in [(1, 1, 1), (9, 1, 2), (5, 2, 32), (3, 7, 3), (2, 32, 5), (2001, 4, n)]:
        args = randn(count, m, n), randn(count, m, k), randn(count, k, n), 0.5, -1.5
        with threads(3):
            assert compare(ROWS["baddbmm"], args).share <= 1, (count, m, k)


@pytest.mark.fuzz
@pytest.mark.parametrize("k", [3, 40], ids=["kernel", "torch"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.full_on_emulator
def test_everything_broadcasts(k, dtype, device):
    randn, batches = Source(dtype, device=device).randn, [(), (3,), (2, 1), (2, 3)]
    scales = {"beta": 2, "alpha": 0.5 - 1j if dtype.is_complex else -0.5}
    for first, second in itertools.product(batches, batches):
        for shape in (), (5,), (4, 1), (1, 4, 5), (3, 1, 1), (2, 3, 4, 5):
            args = randn(*shape), randn(*first, 4, k), randn(*second, k, 5)
            agree(partial(baddbmm, **scales), partial(by_matmul, **scales), args)


@pytest.mark.parametrize("sides", [(32, 32, 32), (33, 2, 2), (2, 33, 2), (2, 2, 33)], ids=str)
def test_only_small_matrices_run_in_the_kernel(sides):
    (m, k, n), randn = sides, Source(torch.float64).randn
    args = randn(3, m, n), randn(3, m, k), randn(3, k, n)
    expected = ["baddbmm", "baddbmm_vjp"] * (max(sides) == 32)
    assert kernels_run_by(lambda: differentiate(baddbmm, args)) == expected
    agree(baddbmm, torch.baddbmm, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [64, 65])
def test_by_default_a_few_products_are_left_to_torch(dtype, count):
    C, A, B = Source(dtype).randn(3, count, 4, 4)
    for beta, start in (0.5, C[0, 0]), (0, C * math.nan):
        call, args = partial(baddbmm, beta=beta, alpha=-2), (start, A.mT, B)
        expected, grads = differentiate(call, args)
        with backend("auto"):
            assert kernels_run_by(partial(call, *args)) == ["baddbmm"] * (count == 65)
            found, _ = differentiate(call, args, grads)
        assert_agree(found, expected, 4 * torch.finfo(dtype).eps)
        assert found[0].is_contiguous()


@pytest.mark.parametrize(
    "sides", [(0, 2, 3), (2, 0, 3), (2, 3, 0), (40, 0, 3), (0, 40, 3)], ids=str
)
def test_empty_sides(sides, each_backend):
    (m, k, n), randn = sides, Source(torch.float64).randn
    for batch in (), (2,), (2, 3):
        args = randn(n), randn(*batch, m, k), randn(*batch, k, n)
        agree(partial(baddbmm, beta=2), partial(by_matmul, beta=2), args)


@pytest.mark.parametrize("k", [3, 40])
@pytest.mark.parametrize("batch", [(), (6,)], ids=str)
def test_beta_of_zero_ignores_nan(k, batch, device):
    _, A, B = Source(torch.float64, device=device).randn(3, *batch, k, k)
    (y, d_input, *_), _ = differentiate(partial(baddbmm, beta=0), (A * math.nan, A, B))
    assert_agree(y, A @ B)
    assert not d_input.any()
    mapped = torch.func.vmap(partial(baddbmm, beta=0))(*(x[None] for x in (A * math.nan, A, B)))
    assert_agree(mapped[0], y)


@pytest.mark.parametrize("k", [9, 40])
def test_one_matrix_and_many_vectors_are_one_tall_product(k):
    randn = Source(torch.float64).randn
    for factors in (randn(2, 5, 1, k), randn(1, k, k)), (randn(k, k), randn(2, 5, k, 1)):
        args = randn(5, 1, 1), *factors
        agree(baddbmm, by_matmul, args)
        with torch.profiler.profile() as profile:
            differentiate(baddbmm, args)
        assert not any("bmm" in event.name for event in profile.events())


@pytest.mark.parametrize("k", [3, 40])
def test_in_place(k, device):
    def in_place(C, A, B):
        target = C.mT * 1
        assert baddbmm(target, A, B, beta=0.5, inplace=True) is target
        return target

    args = Source(torch.float64, device=device).randn(3, 6, k, k).unbind()
    agree(in_place, lambda C, A, B: by_matmul(C.mT, A, B, 0.5), args)
    A = args[1].clone()
    assert_agree(baddbmm(A, A, A, inplace=True), by_matmul(*[args[1]] * 3))


def test_in_place_refuses_a_broadcast_input_and_leaves_it_alone():
    A, row = torch.ones(2, 3, 3), torch.zeros(3)
    for bad in (row, row.expand(2, 3, 3), row[None, None]):
        with pytest.raises(ValueError, match=r"^input must .* inplace=True, got"):
            baddbmm(bad, A, A, inplace=True)
    with pytest.raises(RuntimeError, match="leaf"):
        baddbmm(A.clone().requires_grad_(), A, A, inplace=True)
    assert not row.any()


def test_in_place_under_autocast_keeps_the_digits():
    total, ones = torch.full((2, 4, 4), 1001.0), torch.ones(2, 4, 4)
    with torch.autocast("cpu"):
        assert (baddbmm(total, ones, ones.bfloat16(), inplace=True) == 1005).all()


@pytest.mark.parametrize("k", [3, 40])
def test_in_place_keeps_them_in_a_compiled_backward_too(k):
    def f(C, A, B):
        return baddbmm(C * 1, A, B, inplace=True)

    args = Source().randn(3, 2, k, k).unbind()
    compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
    agree(torch.autocast("cpu")(compiled), f, args, 2e-6)


@pytest.mark.parametrize("k", [3, 40])
def test_a_fault_is_not_tried_again(k):
    A, fault = torch.ones(2, k, k), mock.Mock(side_effect=RuntimeError("illegal memory access"))
    with (
        mock.patch.dict(loader.loaded_kernels, {("baddbmm", "cpu"): fault}),
        mock.patch("torch.baddbmm", fault),
        pytest.raises(RuntimeError, match="illegal memory access"),
    ):
        baddbmm(A, A, A)
    assert fault.call_count == 1


def test_large_matrices_on_mixed_devices():
    A = torch.ones(2, 40, 40)
    with pytest.raises(ValueError, match=r"^batch1 must be on the device of input"):
        baddbmm(A, A.to("meta"), A.to("meta"))


def test_in_place_under_the_compiler():
    def f(C, A, B):
        return baddbmm(C * 1, A, B, inplace=True).sin()

    args = Source(torch.float64).randn(3, 6, 4, 4).unbind()
    agree(torch.compile(f, fullgraph=True, backend="aot_eager"), f, args)


def test_scales_must_suit_the_dtype():
    A = torch.ones(2, 3, 3)
    for name in ("beta", "alpha"):
        with pytest.raises(TypeError, match=f"^{name} must be a number, got complex"):
            baddbmm(A, A, A, **{name: 1j})


@pytest.mark.huge
def test_offsets_past_2_to_the_31():
    count, (A, B) = 2**31 // 256 + 3, Source().randn(2, 16, 16)
    input = torch.arange(count).remainder(7).float()[:, None, None]
    y = baddbmm(input, A, B)
    assert_agree(y[-9:], input[-9:] + A @ B, 1e-6)
    assert_agree(
        baddbmm(y[..., :1, :1], A[:1], y[..., :1])[-9:],
        y[-9:, :1, :1] + A[:1] @ y[-9:, :, :1],
        1e-6,
    )
