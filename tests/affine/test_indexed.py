"""`index_linear` and its layer: broadcasting, shared indices, sparse gradients and tying."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, assert_agree, kernels_run_by, threads
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from structops import backend, index_linear
from structops._testing.check import compare, differentiate
from structops._testing.rows import Source
from structops.nn import IndexLinear

V, E = 11, 5


def draw(batch, picks, device="cpu", dtype=torch.float64):
    randn = Source(dtype, device=device).randn
    j = torch.randint(V, picks, generator=torch.Generator().manual_seed(0))
    return randn(*batch, E), randn(V, E), randn(V), j.to(device)


def by_gathering(x, W, b, j):
    return (x.unsqueeze(-2) * W[j]).sum(-1) + b[j]


SHAPES = [((), (4,)), ((1,), (1, 1)), ((1, 3, 1), (1, 3, 1, 1)), ((), (3, 4)), ((2, 1), (3, 4))]
SHAPES += [((2, 3), (2, 1, 4)), ((2, 3), (4,)), ((3,), (1, 1, 4)), ((3,), (3, 0)), ((0,), (4,))]


@pytest.mark.parametrize(("batch", "picks"), SHAPES, ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_shapes_and_sparse_gradients(batch, picks, sparse, device):
    args = draw(batch, picks, device)
    found, grads = differentiate(partial(index_linear, sparse=sparse), args)
    assert [x.is_sparse for x in found] == [False, False, sparse, sparse]
    assert_agree([x.to_dense() for x in found], differentiate(by_gathering, args, grads)[0])


def test_shared_indices_take_a_matmul():
    x, W, b, j = draw((2, 3), (4,))
    for shared in (j, j[None], j.expand(2, 3, 4)):
        assert not kernels_run_by(partial(index_linear, x, W, b, shared))
        assert_agree(index_linear(x, W, b, shared), by_gathering(x, W, b, j))
    x, W, b = x.float(), W.float(), b.float()
    with torch.autocast("cpu"):
        found, expected = (index_linear(x, W, b, k) for k in (j, j.repeat(2, 3, 1)))
    assert_agree(found, expected, 2**-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_by_default_a_small_table_is_scored_in_full(dtype):
    x, W, b, j = draw((1000,), (1000, 20), dtype=dtype)
    expected, grads = differentiate(index_linear, (x, W, b, j))
    with backend("auto"):
        assert not kernels_run_by(partial(index_linear, x, W, b, j))
        found, _ = differentiate(index_linear, (x, W, b, j.int()), grads)
        assert_agree(found, expected, torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16))
        with pytest.raises(IndexError, match="indices must be at least 0 and below 11, got -1"):
            index_linear(x, W, b, j - 1)


def test_in_a_small_table_nan_reaches_only_what_was_picked():
    x, W, b, j = draw((1000,), (1000, 20))
    j, W[0] = j.clamp(min=1), torch.nan
    with backend("auto"):
        assert all(y.isfinite().all() for y in differentiate(index_linear, (x, W, b, j))[0])
        W[0], x[0] = 1, torch.inf
        assert not differentiate(index_linear, (x, W, b, j))[0][2][0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_kernel_writes_a_large_tables_gradient_for_shared_indices(dtype):
    randn, j = Source(dtype).randn, torch.tensor([7, 2**17 - 1, 7, 0])
    args = randn(3, 8), randn(2**17, 8), randn(2**17), j
    expected, grads = differentiate(by_gathering, args)
    tolerance = 16 * torch.finfo(dtype).eps
    assert_agree(differentiate(index_linear, args, grads)[0], expected, tolerance)
    assert "index_linear_vjp" in kernels_run_by(partial(differentiate, index_linear, args, grads))

    def second_derivative(function):
        W = args[1].clone().requires_grad_()
        loss = function(args[0], W, *args[2:]).square().sum()
        (d_W,) = torch.autograd.grad(loss, W, create_graph=True)
        return torch.autograd.grad(d_W.square().sum(), W)

    assert_agree(second_derivative(index_linear), second_derivative(by_gathering), tolerance)


def test_an_export_from_shared_indices_serves_any():
    layer, (x, _, _, j) = IndexLinear(E, V).double(), draw((3,), (3, 4))
    exported = torch.export.export(layer, (x, j[0].expand(3, 4))).module()
    assert_agree(exported(x, j), layer(x).gather(1, j))


@pytest.mark.parametrize("index", [-1, V])
@pytest.mark.parametrize("picks", [(4,), (3, 4)], ids=["shared", "own"])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_index_out_of_range(index, picks, sparse, each_backend):
    x, W, b, j = draw((3,), picks)
    j.view(-1)[2] = index
    with pytest.raises(IndexError, match=f"^indices must be at least 0 and below {V}, got {index}"):
        index_linear(x, W, b, j, sparse=sparse)
    with pytest.raises((IndexError, RuntimeError)):
        torch.func.vmap(lambda W: index_linear(x, W, b, j))(torch.stack([W, W]))


def test_nothing_as_large_as_the_gather_is_made(each_backend):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    randn = Source(torch.float64).randn
    args = randn(500, 256), randn(V, 256), randn(V), torch.randint(V, (500, 101))
    with Largest() as largest:  # torch.func runs the derivation in the open
        torch.func.vmap(lambda b: index_linear(*args[:2], b, args[3]))(args[2][None])
    assert 500 * 256 <= largest.size <= 2**20
    assert compare(ROWS["index_linear"], args, dense=True).share <= 1


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_frequent_words_and_long_rows_give_the_same_bits_on_any_threads(dtype):
    randn = Source(dtype).randn
    j = (torch.rand(40, 700, generator=torch.Generator().manual_seed(0)) ** 8 * 5000).long()
    args = randn(40, 37), randn(5000, 50)[:, 3:40], randn(5000), j
    assert compare(ROWS["index_linear"], args).share <= 1
    with threads(1):
        expected, grads = differentiate(index_linear, args)
    with threads(3):
        assert_agree(differentiate(index_linear, args, grads)[0], expected, 0)


def test_sparse_adam_moves_only_the_picked_rows(device):
    layer, embedding = (
        IndexLinear(E, V, sparse=True).to(device),
        nn.Embedding(V, E, sparse=True).to(device),
    )
    layer.weight = embedding.weight
    before = [x.clone() for x in layer.parameters()]
    optimizer, j = (
        torch.optim.SparseAdam(layer.parameters()),
        torch.tensor([[1, 4], [4, 4]], device=device),
    )
    layer(embedding(j.new_tensor([7, 1])), j).sum().backward()
    optimizer.step()
    assert (layer.weight != before[0]).any(1).nonzero().flatten().tolist() == [1, 4, 7]
    assert (layer.bias != before[1]).nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize("bias", [False, True])
def test_the_layer_is_a_linear(bias):
    linear, layer = nn.Linear(E, V, bias).double(), IndexLinear(E, V, bias).double()
    layer.load_state_dict(linear.state_dict())
    x, _, _, j = draw((3,), (3, 4))
    assert isinstance(layer, nn.Linear) and layer(x).equal(linear(x))
    assert_agree(layer(x.to_sparse()), linear(x))
    assert_agree(layer(x, j), linear(x).gather(1, j))


@pytest.mark.parametrize("sizes", [(2**28 + 1, 1), (1, 2**28 + 1), (2**17, 2**18), (1, 2**70)])
def test_a_layer_past_its_limits(sizes):
    with pytest.raises(ValueError, match=r"_features must (be|make) at most .* got"):
        IndexLinear(*sizes)


@pytest.mark.huge
def test_a_table_past_2_to_the_31():
    words, randn = 2**31 // 1024 + 9, Source(torch.bfloat16).randn
    W, x = torch.empty(words, 1024, dtype=torch.bfloat16), randn(3, 1024)
    W[-9:], j = randn(9, 1024), torch.randint(9, (3, 4))
    found, grads = differentiate(index_linear, (x, W, None, j + words - 9))
    expected, _ = differentiate(lambda x, W: F.linear(x, W).gather(1, j), (x, W[-9:]), grads)
    assert_agree([*found[:2], found[2][-9:]], expected, 2**-7)
    assert not found[2][:-9:997].any()
