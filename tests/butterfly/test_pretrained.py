"""Adapters and Monarch projections, on whole models."""

import copy
import pickle
import warnings

import pytest
import torch
from support import assert_agree, kernels_run_by, needs_gpu
from torch import nn

from structops import (
    adapter_state_dict,
    add_butterfly_adapters,
    load_adapter_state_dict,
    merge_adapters,
    replace_linear,
)
from structops.nn import Monarch

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
both = pytest.mark.parametrize("change", [add_butterfly_adapters, replace_linear])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(**options):
    return nn.Sequential(
        nn.Linear(12, 20, **options), nn.Tanh(), nn.Linear(20, 5, False, **options)
    )


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 2, 40, 0, batch_first=True), 2)


def turn(model):
    state = adapter_state_dict(model)
    load_adapter_state_dict(model, {k: torch.randn_like(v) / 4 for k, v in state.items()})
    return model


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_adapt_train_save_load_and_merge(dtype, where):
    base, x = mlp(dtype=dtype, device=where), torch.randn(3, 12, dtype=dtype, device=where)
    model, served = copy.deepcopy(base), copy.deepcopy(base)
    assert add_butterfly_adapters(model, ["0", "2"], nblocks=2) == ["0", "2"]
    assert model(x).equal(base(x)) and model[0](input=x).equal(base[0](x))
    model(x).sum().backward()
    trained = {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    assert (
        trained
        == set(adapter_state_dict(model))
        == set(model.state_dict()) - set(base.state_dict())
    )

    add_butterfly_adapters(served, ["0", "2"], nblocks=2)
    load_adapter_state_dict(served, adapter_state_dict(turn(model)))
    assert served(x).equal(model(x)) and not served(x).equal(base(x))
    with torch.autocast(where):
        assert merge_adapters(served) == ["0", "2"]
    assert_agree(served(x), model(x), 4 * torch.finfo(dtype).eps)
    assert repr(served) == repr(base) and not kernels_run_by(lambda: served(x))
    assert merge_adapters(served) == []


def test_copies_and_compiled_models_keep_their_own_adapters():
    model, x = mlp(), torch.randn(3, 12)
    add_butterfly_adapters(model, ["0"])
    expected = turn(model)(x)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other(x).equal(expected)
        merge_adapters(other)
        assert_agree([other(x), model(x)], [expected] * 2, 1e-6)
    assert_agree(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected, 1e-6)


def test_a_second_call_adds_to_the_first():
    model = mlp()
    add_butterfly_adapters(model, ["0"])
    with pytest.warns(UserWarning, match="skips 0: it has an adapter"):
        assert add_butterfly_adapters(model, ["0", "2"]) == ["2"]
    assert sum(p.requires_grad for p in model.parameters()) == 2


def test_a_bad_state_changes_nothing():
    model = mlp()
    with pytest.raises(ValueError, match=r"^model must have adapters"):
        adapter_state_dict(model)
    add_butterfly_adapters(model, ["0", "2"])
    good = {name: value + 1 for name, value in adapter_state_dict(model).items()}
    last = list(good)[-1]
    for bad in (
        {},
        good | {"other": good[last]},
        good | {last: good[last][1:]},
        good | {last: 1},
        [],
    ):
        with pytest.raises((ValueError, TypeError), match=r"^state.* must .* got "):
            load_adapter_state_dict(model, bad)
    assert not any(value.any() for value in adapter_state_dict(model).values())


@both
@pytest.mark.parametrize("padded", [False, True])
def test_the_transformers_fast_path_does_not_bypass_them(change, padded):
    model, x = encoder().eval(), torch.randn(3, 6, 24)
    mask = torch.arange(6) >= torch.tensor([[6], [4], [2]]) if padded else None
    with torch.no_grad():
        before = model(x, src_key_padding_mask=mask)
        change(model, ["1.linear1", "linear2"])
        if change is add_butterfly_adapters:
            assert_agree(model(x, src_key_padding_mask=mask), before, 1e-6)
            turn(model)
        found, slow = (model.train(mode)(x, src_key_padding_mask=mask) for mode in (False, True))
    kept = ~mask if padded else ...
    assert_agree(found[kept], slow[kept], 1e-6)
    assert (found - before)[kept].abs().mean() > 0.01


def test_an_adapted_encoder_has_gradients_in_evaluation():
    model, x, mask = encoder().eval(), torch.randn(2, 6, 24), torch.arange(6).expand(2, 6) > 3
    add_butterfly_adapters(model, ["linear1"])
    model(x, src_key_padding_mask=mask).square().sum().backward()
    assert model.layers[0].linear1.butterfly_adapter.angles.grad.any()
    merge_adapters(model)
    assert model.use_nested_tensor and not any(m._forward_pre_hooks for m in model.modules())


def test_an_encoder_takes_both_changes():
    model, x, mask = encoder().eval(), torch.randn(2, 6, 24), torch.arange(6).expand(2, 6) > 3
    add_butterfly_adapters(model, ["linear1"])
    replace_linear(model, ["linear2"])
    with torch.no_grad():
        expected = turn(model)(x, src_key_padding_mask=mask)
        merge_adapters(model)
        assert_agree(model(x, src_key_padding_mask=mask), expected, 1e-6)


def test_a_jagged_batch_keeps_its_lengths():
    model, rows = nn.Sequential(nn.Linear(6, 6)), [torch.randn(2, 6), torch.randn(5, 6)]
    add_butterfly_adapters(model, ["0"])
    x = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert_agree((x + turn(model)(x)).unbind(), [row + model(row) for row in rows], 1e-6)


def test_a_weight_that_was_tied_later_stops_the_whole_merge():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    add_butterfly_adapters(model, ["0", "1"])
    model[2].weight = nn.Parameter(turn(model)[1].weight.data[2:])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"^model must .* got 1: its weight is tied"):
        merge_adapters(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@both
def test_a_model_made_in_inference_mode(change):
    with torch.inference_mode():
        model = mlp()
    assert list(change(model, ["0"])) == ["0"]
    merge_adapters(model)
    with torch.no_grad():
        assert model(torch.ones(12)).isfinite().all()


def test_nothing_is_frozen_if_every_layer_is_skipped():
    model = encoder()
    with pytest.warns(UserWarning, match="skips"):
        assert add_butterfly_adapters(model, ["out_proj"]) == []
    assert all(p.requires_grad for p in model.parameters())


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


@both
def test_layers_that_are_skipped(change):
    model = nn.ModuleDict({"embed": nn.Embedding(4, 4), "attention": nn.MultiheadAttention(4, 2)})
    model.update({name: nn.Linear(4, 4) for name in ("head", "normed", "plain")})
    model.update({"own": Doubling(4, 4), "lazy": nn.LazyLinear(4)})
    model["head"].weight = model["embed"].weight
    nn.utils.parametrizations.weight_norm(model["normed"])
    with pytest.warns(UserWarning) as caught:
        done = change(model, ["out_proj", "head", "normed", "own", "lazy", "plain"])
    assert list(done) == ["plain"] and {warning.filename for warning in caught} == {__file__}
    words = ["MultiheadAttention", "tied", *["no plain product"] * 3]
    assert all(word in str(warning.message) for word, warning in zip(words, caught, strict=True))


@both
@pytest.mark.parametrize(
    ("targets", "error"),
    [
        *((["linear1", name], ValueError) for name in ("nothing", "norm1", "inear2", "")),
        ([], ValueError),
        ("linear1", TypeError),
        ([0], TypeError),
        (["linear1", "out_proj"], UserWarning),
    ],
)
def test_bad_targets_change_nothing(change, targets, error):
    model = encoder()
    before = repr(model)
    with warnings.catch_warnings(), pytest.raises(error, match=r"^targets must .* got |skips"):
        warnings.simplefilter("error")
        change(model, targets)
    assert repr(model) == before and all(p.requires_grad for p in model.parameters())


@both
def test_a_layer_in_two_places_stays_one(change):
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, shared)
    assert list(change(model, ["1"])) == ["0"] and model[0] is model[1]
    assert len(kernels_run_by(lambda: model(torch.ones(8)))) in (2, 4)


def test_replace_linear_reports_what_it_did():
    model = mlp(dtype=torch.float64).eval()
    model[2].requires_grad_(False)
    old, report = list(model), replace_linear(model, ["0", "2"], groups=3)
    for name, (parameters, error) in report.items():
        before, new = old[int(name)], model[int(name)]
        assert new.to_dense().equal(Monarch.from_dense(before.weight, groups=3).to_dense())
        assert new.bias is before.bias and not new.training
        assert new.weight1.requires_grad == before.weight.requires_grad
        assert parameters == sum(p.numel() for p in new.parameters())
        assert error == pytest.approx(
            ((new.to_dense() - before.weight).norm() / before.weight.norm()).item()
        )


def test_a_weight_that_cannot_be_projected_changes_nothing():
    model = mlp()
    nn.init.constant_(model[2].weight, torch.nan)
    with pytest.raises(ValueError, match=r"^the weight of 2 must have finite values"):
        replace_linear(model, ["0", "2"])
    assert type(model[0]) is nn.Linear


def test_t5_which_looks_at_a_layers_weight():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.arange(9)[None]
    before = model(tokens)[0]
    replace_linear(model, ["wo"], groups=1)
    assert_agree(model(tokens)[0], before, 1e-5)


@pytest.mark.parametrize("size", ["tiny", pytest.param("distilgpt2", marks=pytest.mark.full)])
def test_gpt2(size):
    transformers = pytest.importorskip("transformers")
    if size == "tiny":
        config = transformers.GPT2Config(n_embd=24, n_layer=2, n_head=2, initializer_range=0.2)
        model = transformers.GPT2LMHeadModel(config)
    else:
        try:
            model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
        except OSError:
            pytest.skip("DistilGPT-2 cannot be downloaded")
    model, tokens = model.double().eval(), torch.randint(1000, (2, 9))
    before = model(tokens).logits
    with pytest.warns(UserWarning, match="skips lm_head: its weight is tied"):
        names = add_butterfly_adapters(model, ["c_attn", "c_fc", "lm_head"])
    assert len(names) == 2 * model.config.n_layer and model(tokens).logits.equal(before)
    adapted = turn(model)(tokens).logits
    merge_adapters(model)
    assert_agree(model(tokens).logits, adapted)
    assert (adapted - before).abs().mean() > 0.01
    report = replace_linear(model, ["0.mlp.c_fc"], groups=1)  # one group loses nothing
    assert report["transformer.h.0.mlp.c_fc"].relative_error < 1e-13
    assert_agree(model(tokens).logits, adapted)
