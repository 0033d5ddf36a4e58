"""`weight` is a layer's true matrix, and no write to it is lost."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from support import assert_agree, kernels_run_by
from torch import nn
from torch.nn.utils import prune

import structops


def adapted():
    model = nn.Sequential(nn.Linear(6, 10, dtype=torch.float64))
    structops.add_butterfly_adapters(model, ["0"], nblocks=2)
    nn.init.normal_(model[0].butterfly_adapter.angles)
    return model[0]


BUILD = {
    "adapted": adapted,
    "Butterfly": lambda: structops.nn.Butterfly(6, 10, dtype=torch.float64),
    "complex": lambda: structops.nn.Butterfly(6, 10, dtype=torch.complex128),
    "Monarch": lambda: structops.nn.Monarch(6, 10, 2, dtype=torch.float64),
}


@pytest.fixture(params=BUILD)
def layer(request):
    torch.manual_seed(0)
    return BUILD[request.param]()


def matrix(layer):
    return (layer(torch.eye(6, dtype=layer.bias.dtype)) - layer.bias).T


def test_values_and_two_orders_of_gradients(layer):
    leaves = [p for name, p in layer.named_parameters() if p.requires_grad and name != "bias"]
    x, results = torch.randn(3, 6, dtype=layer.bias.dtype), []
    for W in (layer.weight, matrix(layer)):
        loss = nn.functional.linear(x, W).abs().pow(3).sum() + W.conj().T[1:].real.pow(3).sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(g.abs().square().sum() for g in first), leaves)
        results.append([W.clone(), W.mH.clone(), *first, *second])
    assert_agree(*results)


def test_it_can_be_read_in_every_way(layer):
    W, expected = layer.weight, matrix(layer).detach()
    found = [
        torch.tensor(W.detach().cpu().numpy()),
        torch.tensor(W.tolist(), dtype=W.dtype),
        pickle.loads(pickle.dumps(W)),
        copy.deepcopy(W),
        torch.empty_like(expected).copy_(W.data),
        torch.stack(list(W)),
        W.detach().requires_grad_().clone(),
    ]
    assert_agree(found, [expected] * len(found))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_agree(layer.weight.clone(), expected)
    assert "tensor(" in repr(W)


def test_its_shape_and_dtype_cost_no_kernel(layer):
    assert not kernels_run_by(lambda: (layer.weight.shape, layer.weight.dtype, layer.weight.device))
    assert structops.nn.Butterfly(2**20, 2**20, device="meta").weight.shape == (2**20, 2**20)


def ones():
    return torch.ones(10, 6, dtype=torch.float64)


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2).add_(1),
    "item": lambda layer: layer.weight.__setitem__((0, 1), 1),
    "view": lambda layer: layer.weight.T[1:].chunk(2)[1].detach().zero_(),
    "data": lambda layer: layer.weight.data.copy_(ones()),
    "assigned data": lambda layer: setattr(layer.weight, "data", ones().to(layer.bias.dtype)),
    "init": lambda layer: nn.init.eye_(layer.weight),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight),
    "foreach": lambda layer: torch._foreach_zero_([layer.weight]),
}
REFUSED = {
    "numpy": lambda layer: layer.weight.detach().numpy().fill(0),
    "cast": lambda layer: setattr(layer.weight, "data", ones().half()),
    "transposed": lambda layer: layer.weight.t_(),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(ones())),
    "tensor": lambda layer: setattr(layer, "weight", ones()),
}


@torch.no_grad()
@pytest.mark.parametrize("write", WRITES | REFUSED)
def test_a_write_is_kept_or_refused(layer, write):
    before = matrix(layer)
    if isinstance(layer, nn.Linear) and write in WRITES:
        plain = SimpleNamespace(weight=before, bias=layer.bias)
        for each in (layer, plain):
            WRITES[write](each)
        torch.testing.assert_close(matrix(layer), plain.weight, rtol=0, atol=1e-14)
    else:
        with pytest.raises(Exception, match=r"weight|read-only"):
            (WRITES | REFUSED)[write](layer)
        assert matrix(layer).equal(before)


def test_a_write_leaves_other_rows_alone_and_is_exact_before_training():
    layer = adapted().bfloat16()
    before = layer.get_parameter("weight").clone()
    layer.weight.data[0] = 1
    assert layer.get_parameter("weight")[1:].equal(before[1:])
    layer.butterfly_adapter.reset_parameters()
    layer.weight = nn.Parameter(before * 2)
    layer.weight.data /= 2
    assert layer.get_parameter("weight").equal(before)


def test_freezing_it_freezes_its_parameters(layer):
    layer.bias.requires_grad = False
    layer.weight.requires_grad = False
    layer.weight.detach().requires_grad_()
    assert not any(p.requires_grad for p in layer.parameters())
    layer.weight.requires_grad_()
    assert sum(not p.requires_grad for p in layer.parameters()) == 1


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + x @ self.layer.weight.T


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: copy.deepcopy(torch.fx.symbolic_trace(model)),
        lambda model, x: torch.func.vmap(model),
        lambda model, x: lambda x: torch.func.functional_call(model, model.state_dict(), x),
    ],
    ids=["compile", "export", "strict export", "jit", "fx", "vmap", "functional_call"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_captured_model_has_it_too(layer, capture):
    torch.compiler.reset()
    model, x = Reader(layer), torch.randn(3, 6, dtype=layer.bias.dtype)
    assert_agree(capture(model, x)(x), 2 * x @ matrix(layer).T + layer.bias)


def test_tools_that_handle_parameters_by_name_get_the_stored_one():
    layer, other = adapted(), adapted()
    expected, stored = matrix(layer), layer.state_dict()["weight"]
    assert layer.get_parameter("weight").equal(stored) and not layer.weight.equal(stored)
    other.load_state_dict(layer.state_dict(), assign=True)
    prune.identity(layer, "weight")
    assert_agree([matrix(other), matrix(layer), layer.weight.clone()], [expected] * 3)
    prune.remove(layer, "weight")
    assert_agree(layer.weight.clone(), expected)
    layer.reset_parameters()
    assert not matrix(layer).allclose(expected)


def test_a_weight_that_was_read_before_the_merge_is_rotated_once():
    layer = adapted()
    W, expected = layer.weight, matrix(layer)
    structops.merge_adapters(layer)
    assert_agree([W.clone(), layer.weight], [expected] * 2)


@pytest.mark.parametrize("kind", [structops.nn.Butterfly, structops.nn.Monarch])
def test_a_layer_put_by_hand_into_an_encoder(kind):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(2, 5, 8)
    model.layers[1].linear1, model.layers[0].self_attn.out_proj = kind(8, 12), kind(8, 8)
    mask = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        found, slow = (model.train(mode)(x, src_key_padding_mask=mask) for mode in (False, True))
    assert_agree(found[~mask], slow[~mask], 1e-5)
