"""The four modules: masks, packing, skips, noise, steps and conversion."""

import math

import pytest
import torch
from support import assert_agree, kernels_run_by, needs_jit
from torch import nn
from torch.nn.utils import parametrizations, prune, spectral_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_leaves, tree_map

from structops.nn import VarGRU, VarLSTM, VarSkipGRU, VarSkipLSTM

each_kind = pytest.mark.parametrize("kind", [VarLSTM, VarGRU, VarSkipLSTM, VarSkipGRU])
each_twin = pytest.mark.parametrize(("kind", "twin"), [(VarLSTM, nn.LSTM), (VarGRU, nn.GRU)])
T, B, INPUTS, H = 6, 3, 4, 5
DEEP = {"num_layers": 2, "bidirectional": True}


@pytest.fixture(autouse=True)
def seeded_and_in_double():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def build(kind, device="cpu", **options):
    module = kind(INPUTS, H, **options, device=device)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


def inputs(module, steps=T):
    """An input, with skips if the module takes them; and an initial state."""
    device, count = module.cell0.weight_hh.device, module.num_layers * (1 + module.bidirectional)
    args = [torch.randn(steps, B, INPUTS, device=device, requires_grad=True)]
    args += [torch.randint(steps + 1, (steps, B), device=device)] * module._skips
    h, c = torch.randn(2, count, B, H, device=device)
    return args, (h, c) if module._gates == 4 else h


def with_gradients(module, result, *leaves):
    results = tree_leaves(result)
    loss = sum(y.sin().sum() for y in results)
    return [*results, *torch.autograd.grad(loss, [*leaves, *module.parameters()])]


@each_twin
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("options", [{}, DEEP | {"batch_first": True}], ids=["plain", "deep"])
def test_conversion_keeps_outputs_and_gradients(kind, twin, bias, options, device):
    theirs = twin(INPUTS, H, bias=bias, **options, device=device).eval()
    theirs.weight_hh_l0.requires_grad_(False)
    seed = torch.get_rng_state()
    ours = kind.from_torch(theirs, dropout=0.5)
    back = ours.to_torch(dropout=0)
    assert torch.get_rng_state().equal(seed) and ours.dropout == (0.5, 0.5)
    assert type(back) is twin and repr(back) == repr(theirs) and not back.training
    for mine, other in zip(back.parameters(), theirs.parameters(), strict=True):
        assert mine.equal(other) and mine.requires_grad == other.requires_grad
        assert mine.data_ptr() != other.data_ptr()
    x = torch.randn(T, B, INPUTS, device=device, requires_grad=True)
    for given in (x, x[0], x[:1]):
        found = [m(given, m(given)[1]) for m in (ours, theirs.train(), back)]
        assert_agree(tree_leaves(found[0]), tree_leaves(found[1]))
        assert_agree(tree_leaves(found[2]), tree_leaves(found[1]))
        assert_agree(*(torch.autograd.grad(y.square().sum(), x) for y, _ in found[:2]))


@each_twin
def test_conversion_tells_of_a_dropout_that_it_cannot_keep(kind, twin):
    with pytest.warns(UserWarning, match="lacks this module's dropout=0.3") as caught:
        assert kind.from_torch(twin(2, 3, 2, dropout=0.3)).dropout == (0, 0)
    assert caught[0].filename == __file__
    ours = kind.from_torch(twin(2, 3, 2, dropout=0.3), dropout=0.2)
    with pytest.warns(UserWarning, match="lacks this module's variational dropout"):
        ours.to_torch()
    assert ours.to_torch(dropout=0.3).dropout == 0.3


@each_kind
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_an_episode_gets_what_it_would_alone(kind, dtype, device):
    module = build(kind, device, **DEEP)
    (x, *skips), hx = inputs(module)
    reset = torch.zeros(T, B, device=device)
    reset[[2, 5]] = 1
    spoiled = x.detach().index_fill(0, torch.tensor([0, 1, 5], device=device), math.nan)
    hx = tree_map(lambda h: h.detach() * math.nan, hx)
    y = module(spoiled.requires_grad_(), *skips, hx, reset=reset.to(dtype))[0][2:5]
    alone = module(x[2:5], *((k[2:5] - 2).clamp(0, 3) for k in skips))[0]
    assert_agree(y, alone)
    found, expected = (
        torch.autograd.grad(z.sin().sum(), v)[0] for z, v in [(y, spoiled), (alone, x)]
    )
    assert_agree(found[2:5], expected[2:5])


@each_kind
def test_a_step_takes_a_reset(kind):
    module = build(kind, num_layers=2)
    (x, *skips), hx = inputs(module)
    far, reset = [tree_leaves(hx)[0]] * len(skips), torch.tensor([1, 0, 0])
    found = module.step(x[0], hx, *far, reset=reset)[0]
    assert_agree(found[0], module.step(x[0])[0][0])
    assert_agree(found[1:], module.step(x[0], hx, *far)[0][1:])


def test_conversion_refuses_other_modules():
    with pytest.raises(TypeError, match=r"^module must be a LSTM, got .*GRU"):
        VarLSTM.from_torch(nn.GRU(2, 3))
    with pytest.raises(ValueError, match=r"^module must have a proj_size of 0, got 2"):
        VarLSTM.from_torch(nn.LSTM(2, 3, proj_size=2))


@each_twin
@pytest.mark.parametrize("lengths", [[6, 4, 1], [2, 6, 4]], ids=["sorted", "unsorted"])
def test_a_packed_sequence_as_in_torch(kind, twin, lengths, device):
    ours = build(kind, device, **DEEP, batch_first=True)
    (x,), hx = inputs(ours)
    results = []
    for module in (ours, ours.to_torch()):
        packed, state = module(pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 6), hx)
        y = pad_packed_sequence(packed)[0]
        results.append([y, *tree_leaves(state), *torch.autograd.grad(y.sin().sum(), x)])
    assert_agree(*results)


@pytest.mark.parametrize("batch_first", [False, True])
def test_skips_of_a_packed_sequence(batch_first):
    module, lengths = build(VarSkipGRU, **DEEP, batch_first=batch_first), torch.tensor([2, 6, 4])
    (x, skips), hx = inputs(module)
    mask = torch.arange(T)[:, None] < lengths

    def own(tensor):
        return tensor.transpose(0, 1) if batch_first else tensor

    def pack(tensor, lengths=lengths):
        return pack_padded_sequence(tensor, lengths, enforce_sorted=False)

    y, state = module(own(x), own(skips), hx, mask=own(mask))
    longer = torch.cat([skips.where(skips < T, T + 2), skips[:2]])
    for given in (own(skips), pack(skips), own(longer)):
        packed, found = module(pack(x), given, hx)
        assert_agree([packed.data, found], [pack(own(y)).data, state])
    with pytest.raises(ValueError, match=r"^skip_connect must be packed with"):
        module(pack(x), pack(skips, lengths.flip(0)))
    with pytest.raises(ValueError, match=r"^mask must be None"):
        module(pack(x), own(skips), mask=mask)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64], ids=str)
def test_padding_keeps_the_state_and_its_nan_goes_nowhere(kind, dtype, device):
    module = build(kind, device, **DEEP, dropout=0.25)
    (x, *skips), hx = inputs(module)
    mask = torch.tensor([[1, 1, 0, 1, 0, 0], [0] * T, [0, 1, 1, 1, 1, 1]], device=device).T
    results = []
    for filler in (0, math.nan, math.inf):
        torch.manual_seed(1)
        padded = x.detach().masked_fill(mask[..., None] == 0, filler).requires_grad_()
        results.append(
            with_gradients(module, module(padded, *skips, hx, mask=mask.to(dtype)), padded)
        )
        assert_agree(results[-1], results[0], 0)
    y, *state = results[0][: module._gates - 1]
    assert y[2, 0, :H].equal(y[1, 0, :H]) and y[2, 0, H:].equal(y[3, 0, H:])
    assert y[:, 1].equal(tree_leaves(hx)[0][2:, 1].flatten().expand(T, -1))
    assert all(a[:, 1].equal(b[:, 1]) for a, b in zip(state, tree_leaves(hx), strict=True))
    assert not results[0][module._gates - 1][mask == 0].any()


@each_kind
def test_steps_under_held_noise_are_the_forward(kind, device):
    module = build(kind, device, num_layers=2, dropout=(0.2, 0.4))
    (x, *skips), hx = inputs(module)
    mask = torch.rand(T, B, device=device) < 0.8
    torch.manual_seed(1)
    expected = with_gradients(module, module(x, *skips, hx, mask=mask), x)
    torch.manual_seed(1)
    module.reset_noise(B)
    outputs, history = [], [tree_leaves(hx)[0]]
    for t in range(T):
        far = {}
        if skips:
            picked = [history[k if k <= t else 0][:, b] for b, k in enumerate(skips[0][t])]
            far["hidden_skip"] = torch.stack(picked, 1)
        y, hx = module.step(x[t], hx, mask=mask[t], **far)
        outputs.append(y)
        history.append(tree_leaves(hx)[0])
    assert_agree(with_gradients(module, (torch.stack(outputs), hx), x), expected)


def test_what_step_needs_and_assumes():
    module, x = build(VarSkipLSTM, dropout=0.5), torch.randn(B, INPUTS)
    with pytest.raises(RuntimeError, match="reset_noise"):
        module.step(x)
    module.reset_noise(B)
    assert list(module.state_dict()) == [name for name, _ in module.named_parameters()]
    zeros, noisy = torch.zeros(1, B, H), module.step(x)[0]
    assert noisy.equal(module.step(x, (zeros, zeros), zeros)[0])
    with pytest.raises(ValueError, match=r"^input must have shape \(3, 4\), with the batch_size"):
        module.step(x[:2])
    with pytest.raises(ValueError, match=r"^hidden_skip must have shape \(1, 3, 5\)"):
        module.step(x, hidden_skip=zeros[0])
    assert_agree(module.float().step(x.float())[0].double(), noisy, 1e-6)
    assert not module.double().eval().step(x)[0].allclose(noisy)
    assert_agree(module.step(x[1])[0], module.step(x)[0][1])
    with pytest.raises(ValueError, match=r"^bidirectional must be False"):
        build(VarGRU, **DEEP).step(x)


def test_noise_is_bernoulli_for_each_gate_and_lasts_the_sequence():
    """With everything else zero, the input's gradient is each gate's noise times its slope."""
    module, found = VarLSTM(2000, 1, dropout=(0.25, 0)), []
    x = torch.zeros(3, 2, 2000, requires_grad=True)
    for gate, slope in [(1, 0.25), (2, 0.5)]:
        for parameter in module.parameters():
            nn.init.zeros_(parameter)
        nn.init.ones_(module.cell0.weight_ih[gate])
        torch.manual_seed(0)
        _, (_, c) = module(x, (torch.zeros(1, 2, 1), torch.full((1, 2, 1), 4.0)))
        grad = torch.autograd.grad(c.sum(), x)[0]
        assert ((grad != 0) == (grad[0] != 0)).all()
        found.append(grad[-1] / slope)
        assert_agree(found[-1].unique(), torch.tensor([0, 4 / 3]))
        assert abs(found[-1].mean() - 1) < 0.04
    masks = torch.cat(found)
    assert (masks.corrcoef() - torch.eye(4)).abs().max() < 0.1


@each_kind
def test_dropout_is_new_for_each_call_and_off_in_evaluation(kind):
    module, plain = build(kind, dropout=(0, 0.5)), build(kind)
    plain.load_state_dict(module.state_dict())
    args, _ = inputs(module)
    assert not module(*args)[0].equal(module(*args)[0])
    assert module.eval()(*args)[0].equal(plain(*args)[0])


@each_kind
def test_p_of_one_drops_everything(kind, device):
    module, blind = build(kind, device, dropout=1), build(kind, device)
    blind.load_state_dict({k: x * ("bias" in k) for k, x in module.state_dict().items()})
    args, hx = inputs(module)
    found = with_gradients(module, module(*args, hx), args[0])
    assert_agree(found[0], blind(*args, hx)[0])
    assert all(x.isfinite().all() for x in found) and not found[module._gates - 1].any()


@each_kind
def test_ten_thousand_steps_are_two_halves_and_one_kernel(kind):
    module = build(kind, bias=False)
    (x, *skips), hx = inputs(module, 10_000)
    if skips:  # to the state just before, which the second half numbers from its own start
        skips = [torch.arange(10_000)[:, None].expand(-1, B)]
    assert kernels_run_by(lambda: module(x, *skips, hx)) == ["recurrent_layer"]
    whole = with_gradients(module, module(x, *skips, hx), x)
    first, middle = module(x[:5000], *(k[:5000] for k in skips), hx)
    second, state = module(x[5000:], *(k[:5000] for k in skips), middle)
    assert_agree(with_gradients(module, (torch.cat([first, second]), state), x), whole, 1e-11)


@pytest.mark.parametrize("steps", [1, T])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_skip_out_of_range(steps, bidirectional, each_backend):
    module = build(VarSkipLSTM, bidirectional=bidirectional)
    (x, skips), _ = inputs(module, steps)
    for index in (-1, steps + 1):
        skips[0, 1] = index
        with pytest.raises(IndexError, match=rf"^skip_connect .* below {steps + 1}, got {index}"):
            module(x, skips)
        with pytest.raises((IndexError, RuntimeError)):
            torch.func.grad(lambda x: module(x, skips)[0].sum())(x)


@each_kind
def test_the_checkpoint_and_the_start(kind):
    module = kind(300, 100, **DEEP)
    G, K = module._gates, 200 if module._skips else 100
    for i, width in enumerate([300, 300, 200, 200]):
        cell = dict(module.get_submodule(f"cell{i}").named_parameters())
        shapes = {"weight_ih": (G, width, 100), "weight_hh": (G, K, 100)}
        assert {k: x.shape for k, x in cell.items()} == shapes | dict.fromkeys(
            ["bias_ih", "bias_hh"], (G, 100)
        )
        for name, (_, fan_in, fan_out) in shapes.items():
            assert (cell[name].var((1, 2)) * (fan_in + fan_out) / 2 - 1).abs().max() < 0.05
    assert list(kind(3, 2, bias=False).state_dict()) == ["cell0.weight_ih", "cell0.weight_hh"]


def test_pruning_a_cell():
    module, x = build(VarGRU, dropout=0.1), torch.randn(T, B, INPUTS)
    prune.l1_unstructured(module.cell0, "weight_hh", 0.5)
    for dtype in (torch.float32, torch.float64):
        module.to(dtype)(x.to(dtype))[0].sum().backward()
    assert (module.cell0.weight_hh_orig.grad != 0).equal(module.cell0.weight_hh_mask.bool())
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_agree(module.to_torch(0)(x), module.eval()(x))


@each_twin
@pytest.mark.parametrize(
    "change",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        lambda module, name: WeightNorm.apply(module, name, 0),
        spectral_norm,
        parametrizations.weight_norm,
    ],
    ids=["prune", "weight_norm", "spectral_norm", "parametrised"],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_conversion_takes_computed_weights_as_they_are_now(kind, twin, change):
    theirs, x = twin(INPUTS, H, dtype=torch.float32).eval(), torch.randn(T, B, INPUTS)
    for name in ("weight_ih_l0", "weight_hh_l0"):
        change(theirs, name)
    with torch.no_grad():
        for parameter in theirs.double().parameters():
            parameter += torch.rand_like(parameter)
        ours = kind.from_torch(theirs)
    assert all(parameter.requires_grad for parameter in ours.parameters())
    assert_agree(tree_leaves(ours(x)), tree_leaves(theirs(x)))


def test_conversion_refuses_a_weight_that_other_code_computes():
    theirs = nn.GRU(INPUTS, H)
    weight = theirs.weight_hh_l0
    del theirs.weight_hh_l0
    theirs.weight_hh_l0 = 2 * weight
    with pytest.raises(ValueError, match=r"^module must have weights .* got .* weight_hh_l0"):
        VarGRU.from_torch(theirs)


@each_kind
@pytest.mark.parametrize("odd", [0.5, -math.inf, math.nan])
def test_a_mask_that_cannot_be_read_spoils_only_the_sample_that_is_not_0_or_1(kind, odd):
    module, mask = build(kind, **DEEP), torch.rand(T, B).round()
    args, hx = inputs(module)
    expected = tree_leaves(module(*args, hx, mask=mask))
    mask[2, 1] = odd
    found = torch.func.vmap(lambda m: module(*args, hx, mask=m))(mask[None])
    for [ours], right in zip(tree_leaves(found), expected, strict=True):
        assert ours[:, 1].isnan().all()
        assert_agree(ours[:, ::2], right[:, ::2])


@each_kind
def test_what_code_for_torchs_modules_does(kind):
    module = build(kind)
    module.flatten_parameters()
    args, _ = inputs(module)
    expected = with_gradients(module, module(*args)[0].relu(), args[0])
    assert_agree(with_gradients(module, module(*args)[0].relu_(), args[0]), expected)
    assert not module.step(args[0][0])[0].detach_().requires_grad
    module.dropout = 0.5
    assert not module(*args)[0].equal(module(*args)[0])


@needs_jit
@each_kind
def test_a_trace(kind):
    module = build(kind)
    args, _ = inputs(module)
    with pytest.warns(Warning):  # that tracing is deprecated, and takes shapes for constants
        assert_agree(torch.jit.trace(module, tuple(args))(*args)[0], module(*args)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_in_half_precision_keep_no_copies_of_the_weights(dtype):
    module, saved = VarLSTM(64, 64, dtype=dtype), []
    with (
        torch.autocast("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        y, _ = module.step(torch.ones(2, 64, dtype=dtype))
    assert y.dtype == torch.bfloat16
    large = {x.data_ptr() for x in saved if x.numel() >= 64 * 64}
    assert large == {module.cell0.weight_ih.data_ptr(), module.cell0.weight_hh.data_ptr()}


def test_compiled_with_dropout_a_mask_and_any_length():
    torch.compiler.reset()
    module = build(VarSkipLSTM, **DEEP, dropout=0.25)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for steps in (7, 11):
        (x, skips), hx = inputs(module, steps)
        mask, results = torch.rand(steps, B).round(), []
        with torch.compiler.set_stance("default" if steps == 7 else "fail_on_recompile"):
            for function in (compiled, module):
                torch.manual_seed(1)
                results.append(with_gradients(module, function(x, skips, hx, mask=mask), x))
        assert_agree(*results)


def test_vmap_over_skips_and_masks():
    module = build(VarSkipLSTM, bidirectional=True)
    (x, _), hx = inputs(module)
    skips, masks = torch.randint(T + 1, (2, T, B)), torch.rand(2, T, B).round()
    for dims in (0, None), (None, 0):
        given = [
            tensor[1] if dim is None else tensor
            for tensor, dim in zip((skips, masks), dims, strict=True)
        ]
        found = torch.func.vmap(lambda k, m: module(x, k, hx, mask=m), dims)(*given)
        expected = module(x, skips[1], hx, mask=masks[1])
        assert_agree(tree_leaves(tree_map(lambda y: y[1], found)), tree_leaves(expected))


def test_an_empty_batch(each_backend):
    module, x = build(VarSkipLSTM, **DEEP, dropout=0.5), torch.ones(T, 0, INPUTS)
    y, (h, _) = module(x, x[..., 0].long(), mask=x[..., 0])
    y.sum().backward()
    assert y.shape == (T, 0, 2 * H) and h.shape == (4, 0, H)
    assert not module.cell0.weight_hh.grad.any()
    module = build(VarGRU, dropout=0.5)
    module.reset_noise(0)
    assert module.step(x[0])[0].shape == (0, H)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("input", torch.ones(0, B, INPUTS).double(), ValueError),
        ("input", torch.ones(T, B, 1, INPUTS).double(), ValueError),
        ("input", torch.ones(T, B, INPUTS).double().to_sparse(), TypeError),
        ("hx", torch.ones(2, 1, B, H).double(), TypeError),
        ("hx", (torch.ones(B, H).double(),) * 2, ValueError),
        ("hx", (torch.ones(1, B, H).double(), torch.ones(1, 1, H).double()), ValueError),
        ("hx", (torch.ones(1, B, H).double(), None), TypeError),
        ("hx", (torch.ones(1, B, H).float(),) * 2, TypeError),
        ("mask", torch.ones(B, T), ValueError),
        ("mask", torch.ones(T, B, 1), ValueError),
        ("mask", torch.full((T, B), -math.inf), ValueError),
        ("mask", torch.ones(T, B, device="meta"), ValueError),
        ("mask", [1] * T, TypeError),
        ("reset", torch.ones(B, T), ValueError),
        ("reset", torch.full((T, B), 0.5), ValueError),
        ("reset", True, TypeError),
        ("skip_connect", torch.ones(T, B), TypeError),
        ("skip_connect", torch.ones(B, T).long(), ValueError),
        ("skip_connect", None, TypeError),
    ],
)
def test_bad_arguments(name, value, error):
    module = build(VarSkipLSTM)
    (x, skips), _ = inputs(module)
    with pytest.raises(error, match=f"^([hc] of )?{name} must .* got "):
        module(**{"input": x, "skip_connect": skips, name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("dropout", p, ValueError) for p in (-0.1, 1.5, math.nan, (0, 2), (0.1,) * 3)),
        *(("dropout", p, TypeError) for p in (None, "0.1", True)),
        *((size, 0, ValueError) for size in ("input_size", "hidden_size", "num_layers")),
        ("hidden_size", 2.0, TypeError),
        ("batch_first", 0.5, TypeError),
        ("dtype", torch.complex64, TypeError),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got "):
        VarGRU(**{"input_size": 2, "hidden_size": 3, name: value})
