"""The paths through the layer's kernels that the contract suite's small samples do not take."""

import math

import pytest
import torch
from emulation import emulated
from support import ROWS, PrivateCalls, assert_agree, threads

import structops
from structops._testing.check import compare, differentiate
from structops._testing.recurrent import as_in_torch, draw
from structops._testing.rows import Source
from structops.recurrent.layer import run_layer
from structops.recurrent.through_time import Layer

KINDS = {"LSTM": (True, False), "GRU": (False, False)}
KINDS |= {"SkipLSTM": (True, True), "SkipGRU": (False, True)}
each_kind = pytest.mark.parametrize("kind", KINDS)


def layer(kind, T, B, inputs, H, dtype=torch.float64, everything=True, device="cpu"):
    source = Source(dtype, (B,), choose=lambda options: options[-everything], device=device)
    return ROWS[f"nn.Var{kind}"], draw(source, *KINDS[kind], T, inputs, H)


@pytest.mark.fuzz
@each_kind
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("everything", [False, True])
def test_several_chunks_of_uneven_length(kind, reverse, everything):
    row, a = layer(kind, 23, 61, 130, 9, everything=everything)
    assert compare(row, (*a, reverse)).share <= 1


@pytest.mark.full
def test_several_chunks_in_the_emulator():
    row, a = layer("SkipLSTM", 5, 300, 4100, 2)
    with emulated("recurrent", finds_races=False) as state:
        assert compare(row, (*a, True)).share <= 1
        assert state.launches > 0


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("H", [1, 7, 8, 17, 32, 47, 65, 130, 200])
def test_every_block_of_the_small_product(dtype, H):
    with threads(1):
        for B in (1, 2, 3, 4, 5, 6, 7, 13):
            row, a = layer("SkipGRU", 3, B, 5, H, dtype)
            assert compare(row, (*a, False)).share <= 1, B


def products_by_torch(a):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_layer(a)
    return sum(event.name == "aten::bmm" for event in profile.events())


@each_kind
def test_a_large_step_of_few_samples_is_shared_out_by_columns(kind):
    row, a = layer(kind, 6, 3, 3, 300)
    for count in (1, 3, 4):
        with threads(count):
            assert products_by_torch(a) == 0
            assert compare(row, (*a, True)).share <= 1


@pytest.mark.fuzz
@pytest.mark.parametrize(("lstm", "P"), [(False, 0), (True, 0), (True, 19)])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    ("T", "B", "inputs", "H"),
    [(23, 61, 130, 21), (1, 2, 330, 70), (1, 9, 330, 70), (3, 3, 17, 300), (3, 700, 300, 20)],
)
def test_torchs_layout_with_norms_and_projections(lstm, P, norm, T, B, inputs, H):
    source = Source(torch.float64, (B,), choose=lambda options: options[-1])
    a = as_in_torch(draw(source, lstm, False, T, inputs, H, norm, P))
    assert compare(ROWS["nn.LSTM" if lstm else "nn.VarGRU"], (*a, B % 2 == 1)).share <= 1


def test_a_step_is_one_kernel_of_ours_on_a_gpu():
    launches = []
    for T in (4, 9):
        row, a = layer("SkipLSTM", T, 2, 3, 5)
        with emulated("recurrent") as state:
            differentiate(row.function, (*a, False))
            launches.append(state.launches)
    assert launches[1] - launches[0] == 2 * 5


def test_a_bad_skip_is_an_assert_on_a_gpu():
    _, a = layer("SkipGRU", 4, 2, 3, 5)
    for index in (-1, 5):
        with emulated("recurrent"), pytest.raises(RuntimeError, match="between 0 and T"):
            bad = a._replace(skip_connect=torch.full((4, 2), index))
            torch.ops.structops_emulated.recurrent_layer(*bad, False, False)


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_activations_to_a_few_units_of_rounding(dtype):
    sizes = torch.cat([torch.logspace(-30, 38, 999), torch.linspace(0, 800, 40_001)]).to(dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])[:, None]
    a = Layer(x[None], 0 * x.nan_to_num(), torch.ones(4, 1, 1), torch.zeros(4, 1, 1))
    a = Layer(*(tensor.to(dtype) for tensor in a[:4]), c=a.h)
    kept = torch.ops.structops.recurrent_layer(*a, False, True)[2][0]
    info = torch.finfo(dtype)
    for found, exact in (kept[:, 0], x.double().sigmoid()), (kept[:, 2], x.double().tanh()):
        close = {"rtol": 3 * info.eps, "atol": info.tiny, "equal_nan": True}
        torch.testing.assert_close(found.double(), exact, **close)
        assert found[-3:-1].double().equal(exact[-3:-1])
    if dtype == torch.float32:  # the slope, 1 - tanh^2, needs the last bit of a tanh near 1
        assert (kept[:, 2] - x.double().tanh())[x.abs() > 2].abs().max() < 0.35 * info.eps


@each_kind
def test_the_reserve_is_kept_only_for_a_gradient_and_is_not_needed(kind, device):
    row, a = layer(kind, 4, 2, 3, 5, device=device)
    with PrivateCalls() as calls:
        run_layer(a)
        expected, grads = differentiate(row.function, (*a, True))
    assert [len(result[2]) for _, _, result in calls.forward] == [0, 4]

    def unkept(*args):
        return torch.ops.structops.recurrent_layer(*args, True, False)[: len(grads)]

    assert_agree(differentiate(unkept, a, grads)[0], expected)


def test_the_last_c_alone_has_a_gradient(device):
    row, a = layer("SkipLSTM", 4, 2, 3, 5, device=device)
    found, grads = differentiate(lambda *args: row.function(*args)[1], (*a, True))
    expected, _ = differentiate(lambda *args: row.oracle(*args)[1], (*a, True), grads)
    assert_agree(found, expected)


def test_a_vanishing_gradient_ends_at_zero():
    """It shrinks by 0.73 at each step, which rounds the least denormal to itself."""
    h = torch.ones(1, 1, requires_grad=True)
    a = Layer(torch.ones(400, 1, 1), h, torch.ones(3, 1, 1), torch.zeros(3, 1, 1))
    assert torch.autograd.grad(run_layer(a)[0][-1], h)[0] == 0


@pytest.mark.huge
@pytest.mark.parametrize(("inputs", "H"), [(1, 16), (256, 1)], ids=["reserve", "input"])
def test_offsets_past_2_to_the_31(inputs, H):
    """Only the last two steps are live. They lie past the end of 32-bit offsets."""
    B = 512
    T = 2**31 // (B * max(inputs, 5 * H)) + 3
    _, small = layer("LSTM", 2, B, inputs, H, torch.float32)
    mask, reset = torch.zeros(2, T, B, dtype=torch.bool)
    big = small._replace(input=torch.zeros(T, B, inputs), mask=mask, reset=reset)
    big.input[-2:], mask[-2:], reset[-2:] = small.input, small.mask, small.reset

    def ends(a):
        leaves = [x.requires_grad_() for x in (a.input, a.h, a.w_ih, a.w_hh)]
        with structops.backend("native"):
            y = run_layer(a)[0][-2:]
        d_input, *others = torch.autograd.grad(y.square().sum(), leaves)
        return y, d_input[-2:], *others

    assert_agree(ends(big), ends(small), 1e-5)
