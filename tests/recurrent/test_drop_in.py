"""`LSTM` and `GRU`, against torch's modules."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import PrivateCalls, assert_agree, kernels_run_by, needs_gpu
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import structops
from structops._bench.recurrent import loop_with_resets
from structops.nn import GRU, LSTM, VarLSTM
from structops.recurrent import drop_in

T, B, INPUTS, H = 7, 3, 4, 6
DEEP = {"num_layers": 2, "bidirectional": True}
each_twin = pytest.mark.parametrize(
    ("kind", "twin", "extra"),
    [(LSTM, nn.LSTM, {}), (LSTM, nn.LSTM, {"proj_size": 3}), (GRU, nn.GRU, {})],
    ids=["LSTM", "projected", "GRU"],
)


def pair(kind, twin, device="cpu", **options):
    modules = []
    for own in (kind, twin):
        torch.manual_seed(0)
        modules.append(own(INPUTS, H, **options, dtype=torch.float64).to(device))
    return modules


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def everything(module, x, *args, call=None, **options):
    """The output, the state, and the gradients of the input, the start and the parameters."""
    torch.manual_seed(1)
    output, state = (call or module)(x, *args, **options)
    found = [y.data if isinstance(y, PackedSequence) else y for y in (output, *tree_leaves(state))]
    leaves = [x.data if isinstance(x, PackedSequence) else x, *tree_leaves(args)]
    loss = sum(y.sin().sum() for y in found)
    return [*found, *torch.autograd.grad(loss, [*leaves, *module.parameters()])]


def start_for(module, x):
    return tree_map(lambda h: torch.randn_like(h).requires_grad_(), module(x)[1])


def forms(device="cpu"):
    packed = pack_padded_sequence(
        randn(T, B, INPUTS, device=device), [2, 7, 4], enforce_sorted=False
    )
    return randn(T, B, INPUTS, device=device), randn(T, INPUTS, device=device), packed


@each_twin
@pytest.mark.parametrize(
    "options", [{}, DEEP | {"batch_first": True, "bias": False}], ids=["plain", "deep"]
)
def test_it_is_torchs_module(kind, twin, extra, options, device):
    ours, theirs = pair(kind, twin, device, **options, **extra)
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    for x in forms(device):
        assert_agree(everything(ours, x), everything(theirs, x))
        hx = start_for(theirs, x)
        assert_agree(everything(ours, x, hx), everything(theirs, x, hx))


@each_twin
def test_dropout_between_layers_is_torchs(kind, twin, extra):
    ours, theirs = pair(kind, twin, **DEEP, dropout=0.4, **extra)
    x = randn(T, B, INPUTS)
    assert_agree(everything(ours, x), everything(theirs, x))
    assert_agree(everything(ours.eval(), x), everything(theirs.eval(), x))


@each_twin
def test_only_a_plain_call_goes_to_torch_on_other_devices(kind, twin, extra):
    ours, theirs = pair(kind, twin, **DEEP, batch_first=True, **extra)
    with mock.patch.object(drop_in, "uses_vendor", lambda x: True):
        for x in forms():
            assert not kernels_run_by(lambda x=x: ours(x))
            assert_agree(everything(ours, x), everything(theirs, x))
            hx = start_for(theirs, x)
            assert_agree(everything(ours, x, hx), everything(theirs, x, hx))
        x, flags = forms()[0], torch.ones(T, B)
        for option in ("mask", "reset"):
            assert kernels_run_by(lambda option=option: ours(x, **{option: flags}))
        dropping = kind(INPUTS, H, recurrent_dropout=0.1).double()
        assert kernels_run_by(lambda: dropping(x)) and not kernels_run_by(
            lambda: dropping.eval()(x)
        )
        assert kernels_run_by(lambda: kind(INPUTS, H, layer_norm=True).double()(x))


@needs_gpu
def test_and_so_to_cudnn():
    output = LSTM(INPUTS, H, device="cuda")(torch.randn(T, B, INPUTS, device="cuda"))[0]
    assert "Cudnn" in output.grad_fn.name()


@pytest.mark.parametrize(("kind", "twin"), [(LSTM, nn.LSTM), (GRU, nn.GRU)])
def test_resets_are_the_loops(kind, twin, device):
    ours, theirs = pair(kind, twin, device)
    x, reset = randn(T, B, INPUTS, device=device), torch.rand(T, B, device=device) < 0.4
    found = everything(ours, x, call=lambda x: (ours(x, reset=reset.float())[0], ()))
    assert_agree(
        found, everything(theirs, x, call=lambda x: (*loop_with_resets(theirs, x, reset), ()))
    )


@each_twin
@pytest.mark.parametrize("layer_norm", [False, True])
def test_nothing_crosses_a_reset_in_either_direction(kind, twin, extra, layer_norm, device):
    module = kind(INPUTS, H, **DEEP, **extra, layer_norm=layer_norm, batch_first=True)
    module, x = module.to(device, torch.float64), randn(B, T, INPUTS, device=device)
    reset, hx = torch.zeros(B, T, dtype=torch.bool, device=device), start_for(module, x)
    reset[:, [2, 5]] = True
    spoiled = x.masked_fill(reset.cumsum(1)[..., None] != 1, math.nan)
    found = module(spoiled, tree_map(lambda h: h * math.nan, hx), reset=reset)[0][:, 2:5]
    alone = module(x[:, 2:5])[0]
    assert_agree(found, alone)
    assert_agree(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, alone)))
    middle = module(x, hx, reset=reset)[0][:, 2:5].sum()
    d_x, *d_start = torch.autograd.grad(middle, [x, *tree_leaves(hx)])
    assert not any(d.any() for d in (d_x[:, :2], d_x[:, 5:], *d_start))


def test_a_start_that_is_reset_reaches_no_gradient(each_backend):
    module, x = LSTM(INPUTS, H, layer_norm=True).double(), randn(T, B, INPUTS)
    hx, reset = (torch.full((1, B, H), math.nan).double(),) * 2, torch.eye(T, 1).expand(T, B)
    found = everything(module, x, call=lambda x: module(x, hx, reset=reset))
    assert_agree(found, everything(module, x))


def test_a_reset_that_cannot_be_read_spoils_only_the_sample_that_is_not_0_or_1():
    module, x, reset = GRU(INPUTS, H).double(), randn(T, B, INPUTS), torch.ones(T, B)
    reset[3, 1] = 0.5
    [y] = torch.func.vmap(lambda reset: module(x, reset=reset)[0])(reset[None])
    assert y[:, 1].isnan().all() and y[:, ::2].isfinite().all()


@each_twin
def test_a_packed_sequence_costs_its_real_steps(kind, twin, extra):
    ours, theirs = pair(kind, twin, **DEEP, **extra)
    lengths = torch.tensor([3, 300, 40, 1] + [2, 5] * 30)
    x, reset = randn(300, 64, INPUTS), torch.rand(300, 64) < 0.1
    packed, flags = (pack_padded_sequence(y, lengths, enforce_sorted=False) for y in (x, reset))
    hx = start_for(theirs, packed)
    assert_agree(everything(ours, packed, hx), everything(theirs, packed, hx))
    with PrivateCalls() as calls:
        ours(packed)
    assert sum(args[0].shape[:2].numel() for _, args, _ in calls.forward) < 4 * 1.5 * lengths.sum()

    mask = torch.arange(300)[:, None] < lengths
    y, state = ours(x, hx, reset=reset & mask, mask=mask)
    for given in (flags, reset, reset.float()):
        found, last = ours(packed, hx, reset=given)
        assert_agree(
            [pad_packed_sequence(found)[0], *tree_leaves(last)],
            [y * mask[..., None], *tree_leaves(state)],
        )


def test_recurrent_dropout_is_the_variational_modules_on_the_state():
    ours, x = LSTM(INPUTS, H, **DEEP, recurrent_dropout=0.3).double(), randn(T, B, INPUTS)
    same = VarLSTM.from_torch(ours)
    assert same.dropout == (0, 0.3)
    found = everything(ours, x)[:4]
    assert_agree(found, everything(same, x)[:4])
    assert not torch.allclose(found[0], ours.eval()(x)[0], atol=1e-3)
    assert ours(x)[0].equal(ours(x)[0])


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_layer_norm_is_ba_et_als(kind, device):
    module, x = (
        kind(INPUTS, H, layer_norm=True).to(device, torch.float64),
        randn(T, B, INPUTS, device=device),
    )
    own = {name.removesuffix("_l0"): value for name, value in module.named_parameters()}
    assert all((value == ("gain" in name)).all() for name, value in list(own.items())[4:])
    for value in own.values():
        value.data += torch.randn_like(value) / 4

    def product(v, side):
        parts = (v @ own[f"weight_{side}"].T).split(4 * H if kind is LSTM else 2 * H, 1)
        y = torch.cat([F.layer_norm(part, part.shape[1:]) for part in parts], 1)
        return (y * own[f"gain_{side}"] + own[f"bias_{side}"]).split(H, 1)

    def loop(x):
        h = c = x.new_zeros(B, H)
        for x_t in x:
            p, q = product(x_t, "ih"), product(h, "hh")
            first, second = (p[0] + q[0]).sigmoid(), (p[1] + q[1]).sigmoid()
            if kind is GRU:
                h = (1 - second) * (p[2] + first * q[2]).tanh() + second * h
            else:
                c = second * c + first * (p[2] + q[2]).tanh()
                h = (p[3] + q[3]).sigmoid() * F.layer_norm(
                    c, (H,), own["gain_c"], own["bias_c"]
                ).tanh()
        return h, ()

    found = everything(module, x, call=lambda x: (module(x)[0][-1], ()))
    assert_agree(found, everything(module, x, call=loop), 1e-11)


def test_the_usual_loop_of_initialisers():
    module = LSTM(64, 32, layer_norm=True)
    for name, parameter in module.named_parameters():
        if "weight" in name:
            nn.init.orthogonal_(parameter)
        elif "bias" in name:
            nn.init.zeros_(parameter)
    assert_agree(module.weight_hh_l0.T @ module.weight_hh_l0, torch.eye(32), 1e-5)
    assert (module.gain_hh_l0 == 1).all()


@each_twin
def test_conversion_takes_current_weights_and_keeps_the_dropout(kind, twin, extra):
    theirs, x = twin(INPUTS, H, **DEEP, dropout=0.3, **extra).eval(), randn(T, B, INPUTS)
    prune.l1_unstructured(theirs, "weight_hh_l0", 0.5)
    parametrizations.weight_norm(theirs, "weight_ih_l1")
    for parameter in theirs.double().parameters():
        parameter.data += torch.rand_like(parameter)
    ours = kind.from_torch(theirs, recurrent_dropout=0.2)
    with pytest.warns(UserWarning, match="lacks this module's recurrent_dropout=0.2"):
        back = ours.to_torch()
    assert type(back) is twin and ours.dropout == back.dropout == 0.3
    for module in (ours, back):
        assert_agree(tree_leaves(module(x)), tree_leaves(theirs(x)))
    with pytest.raises(ValueError, match=r"^layer_norm must be False"):
        kind(2, 3, layer_norm=True).to_torch()


def test_it_can_be_pruned_and_parametrised_itself():
    x, modules = randn(T, B, INPUTS), pair(GRU, nn.GRU)
    for module in modules:
        prune.l1_unstructured(module, "weight_hh_l0", 0.5)
        parametrizations.weight_norm(module, "weight_ih_l0")
    assert_agree(*(everything(module, x) for module in modules))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *((size, 0, ValueError) for size in ("input_size", "hidden_size", "num_layers")),
        ("hidden_size", 2**40, ValueError),
        ("proj_size", 3, ValueError),
        ("recurrent_dropout", 1.5, ValueError),
        ("layer_norm", 1, TypeError),
        ("dtype", torch.complex64, TypeError),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got "):
        LSTM(**{"input_size": 2, "hidden_size": 3, name: value})


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_packed_call_under_autocast_has_torchs_dtypes(name):
    x = torch.nn.utils.rnn.pack_sequence([torch.ones(3, 4), torch.ones(2, 4)])
    with torch.autocast("cpu"):
        results = [getattr(space, name)(4, 5)(x) for space in (structops.nn, torch.nn)]
    found, expected = ([y.data.dtype, h[0].dtype] for y, h in results)
    assert found == expected


def test_a_subclass_may_do_what_one_of_torchs_does():
    x, results = torch.randn(3, 2, 4), []
    for space in (structops.nn, torch.nn):
        torch.manual_seed(0)
        module = space.LSTM(4, 5)
        module.gates = torch.nn.Tanh()
        module._flat_weights[1] = module.weight_hh_l0 * 3
        y, state = module(x)
        module.check_forward_args(x, state, None)
        results.append([module.gates(y), *module.permute_hidden(state, torch.tensor([1, 0]))])
    torch.testing.assert_close(*results)
