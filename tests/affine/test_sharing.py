"""An operand that a batch shares costs memory once."""

import itertools
from functools import partial

import pytest
import torch
from allocation import peak_share
from support import assert_agree

from structops import affine_grid, baddbmm, index_linear, nce_loss, sampled_softmax_loss
from structops._testing.check import differentiate

WHOLE, PARTS = (16, 32), [(), (16, 1), (32,)]
MOST = 7  # where a copy for each sample would make it 16 or more


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def product(side, name, part):
    """A call in which this factor is the large one, and has only a `part` of the batch."""
    matrices, column, row = leaf(*part, side, side), leaf(*WHOLE, side, 1), leaf(*WHOLE, 1, side)
    return {
        "batch1": (leaf(1), matrices, column),
        "batch2": (leaf(1), row, matrices),
        "both": (leaf(*WHOLE, 1, 1), leaf(*part, 1, side), leaf(*part, side, 1)),
        "crossed": (leaf(1), leaf(16, 1, 1, side), leaf(32, side, 1)),
    }[name]


@pytest.mark.parametrize("side", [32, 100], ids=["kernel", "torch"])
@pytest.mark.parametrize("name", ["batch1", "batch2", "both", "crossed"])
def test_a_broadcast_factor(side, name, each_backend):
    for part in PARTS:
        assert peak_share(baddbmm, *product(side, name, part)) < MOST, part


@pytest.mark.parametrize("side", [32, 100], ids=["kernel", "torch"])
@pytest.mark.parametrize("how", ["float32", "bfloat16", "autocast"])
def test_an_expanded_factor(side, how, each_backend):
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    for part, batch in [((), (512,)), ((16, 1), WHOLE)]:
        A = torch.randn(*part, side, side, dtype=dtype).expand(*batch, -1, -1)
        x = torch.randn(*batch, side, 1, dtype=dtype, requires_grad=True)
        with torch.autocast("cpu", enabled=how == "autocast"):
            for args in (x, A, x), (x.mT, x.mT, A.mT):
                assert peak_share(baddbmm, *args) < MOST
                expected = baddbmm(*(v.contiguous() for v in args))
                assert_agree(baddbmm(*args), expected, 1e-5 if how == "float32" else 2**-6)


@pytest.mark.parametrize("k", [3, 40])
def test_factors_that_are_all_expanded_give_a_result_of_their_own(k):
    A = torch.randn(k, k, dtype=torch.float64)
    found = baddbmm(*[A.expand(2, 3, k, k)] * 3)
    assert found.is_contiguous()
    assert_agree(found, (A + A @ A).expand(2, 3, k, k))


@pytest.mark.parametrize("E", [3, 40], ids=["few features", "many"])
@pytest.mark.parametrize("sparse", [False, True])
def test_index_linear_in_every_pattern(E, sparse, each_backend):
    def dense(x, W, b, j):
        return (x.unsqueeze(-2) * W[j]).sum(-1) + b[j]

    batches = [(), (2,), (3, 1), (4, 1, 2), (4, 3, 2)]
    for first, second in itertools.product(batches, batches):
        args = (
            *(leaf(*s).double() for s in [(*first, E), (7, E), (7,)]),
            torch.randint(7, (*second, 5)),
        )
        found, grads = differentiate(partial(index_linear, sparse=sparse), args)
        assert found[0].is_contiguous()
        assert_agree([x.to_dense() for x in found], differentiate(dense, args, grads)[0])


@pytest.mark.parametrize("part", PARTS, ids=str)
@pytest.mark.parametrize("expand", [False, True], ids=["broadcast", "expanded"])
def test_a_shared_input_or_shared_indices(part, expand):
    def shared(x):
        return x.detach().expand(*WHOLE, -1) if expand else x

    args = shared(leaf(*part, 2048)), leaf(4, 2048), leaf(4), torch.randint(4, (*WHOLE, 2))
    assert peak_share(index_linear, *args) < MOST
    args = leaf(*WHOLE, 2), leaf(4, 2), leaf(4), shared(torch.randint(4, (*part, 500)))
    assert peak_share(index_linear, *args) < 4


@pytest.mark.parametrize("picks", [(2000,), (500, 1, 4)], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_word_that_shared_indices_repeat_is_summed_in_float32(picks, sparse):
    x, W, b = (torch.ones(size, dtype=torch.bfloat16) for size in [(8, 2), (3, 2), (3,)])
    leaves, j = [W.requires_grad_(), b.requires_grad_()], torch.ones(picks, dtype=torch.long)
    for grad in torch.autograd.grad(index_linear(x, W, b, j, sparse=sparse).sum(), leaves):
        assert (grad.to_dense()[1] == 16_000).all()


def test_a_table_that_vmap_shares():
    args = leaf(64, 8), leaf(5000, 8), leaf(5000), torch.randint(5000, (64, 3))
    assert peak_share(torch.func.vmap(index_linear, (0, None, None, 0)), *args) < MOST


@pytest.mark.parametrize("function", [nce_loss, sampled_softmax_loss])
def test_shared_noise_costs_no_more_than_the_scores_do(function):
    scores, noise = leaf(*WHOLE, 50), leaf(50)
    for shared in noise, noise.detach().expand_as(scores):
        assert peak_share(function, scores, shared) < MOST
        assert_agree(function(scores, shared), function(scores, noise.repeat(*WHOLE, 1)), 1e-6)


def test_a_shared_theta_costs_only_its_grid(each_backend):
    theta = torch.randn(2, 3).expand(64, 2, 3)
    assert peak_share(affine_grid, theta, (64, 1, 32, 32)) < 1.5
