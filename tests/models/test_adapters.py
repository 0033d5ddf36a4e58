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
    with pytest.raises(ValueError, match="got 0: it has an adapter"):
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
    model[2].weight = nn.Parameter(turn(model).get_parameter("1.weight").data[2:])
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


@both
def test_to_change_nothing_is_an_error(change):
    model = nn.ModuleDict({"embed": nn.Embedding(4, 4), "head": nn.Linear(4, 4)})
    model["head"].weight = model["embed"].weight
    for targets in (["head"], "all-linear", "he.*"):
        with pytest.raises(ValueError, match=r"^model must .* got head: its weight is tied"):
            change(model, targets)
    with pytest.raises(ValueError, match=r"^model must have linear layers .* got none"):
        change(nn.Sequential(nn.ReLU()), "all-linear")
    assert all(p.requires_grad for p in model.parameters())


@both
def test_layers_that_are_skipped(change):
    model = nn.ModuleDict({"embed": nn.Embedding(4, 4)})
    model.update({name: nn.Linear(4, 4) for name in ("head", "normed", "patched", "plain")})
    model.update({"lazy": nn.LazyLinear(4)})
    model["head"].weight, model["patched"].forward = model["embed"].weight, torch.neg
    nn.utils.parametrizations.weight_norm(model["normed"])
    with pytest.warns(UserWarning) as caught:
        done = change(model, "all-linear")
    assert list(done) == ["plain"] and {warning.filename for warning in caught} == {__file__}
    words = ["tied", *["no plain product"] * 3]
    assert all(word in str(warning.message) for word, warning in zip(words, caught, strict=True))


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * input @ self.weight.T


def test_a_layer_with_its_own_forward_is_adapted_but_not_replaced():
    model, x = nn.Sequential(Doubling(6, 4)), torch.randn(3, 6)
    with pytest.raises(ValueError, match="its class has its own forward"):
        replace_linear(model, ["0"])
    add_butterfly_adapters(model, ["0"])
    expected = 2 * turn(model)[0].butterfly_adapter(x) @ model.state_dict()["0.weight"].T
    assert_agree(pickle.loads(pickle.dumps(model))(x), expected, 1e-6)
    merge_adapters(model)
    assert type(model[0]) is Doubling
    assert_agree(model(x), expected, 1e-6)


@both
@pytest.mark.parametrize(
    ("targets", "error"),
    [
        *((["linear1", name], ValueError) for name in ("nothing", "norm1", "inear2", "")),
        *((targets, ValueError) for targets in ([], "linear1", "(", ".*norm1")),
        ([0], TypeError),
        (None, TypeError),
    ],
)
def test_bad_targets_change_nothing(change, targets, error):
    model = encoder()
    before = repr(model)
    with pytest.raises(error, match=r"^targets must .* got "):
        change(model, targets)
    assert repr(model) == before and all(p.requires_grad for p in model.parameters())


@both
def test_a_warning_that_is_an_error_changes_nothing(change):
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[2])
    before = repr(model)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="skips"):
        warnings.simplefilter("error")
        change(model, ["0", "2"])
    assert repr(model) == before and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    "targets", ["all-linear", r".*\.1\.mlp\.c_.*", ["c_proj", "0.attn.c_attn"]]
)
def test_targets_mean_what_they_mean_in_peft(targets):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=9)
    config.tie_word_embeddings = False
    ours, theirs = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    theirs = peft.get_peft_model(
        theirs, peft.LoraConfig(target_modules=targets, fan_in_fan_out=True)
    )
    assert add_butterfly_adapters(ours, targets) == theirs.targeted_module_names


def test_modules_to_save_are_trained_whole_and_stay_so():
    model = nn.Sequential(mlp(), mlp(), nn.Linear(5, 5))
    for bad, error in [(["3"], ValueError), ("1", TypeError)]:
        with pytest.raises(error, match=r"^modules_to_save must .* got "):
            add_butterfly_adapters(model, ["0.0"], modules_to_save=bad)
    assert add_butterfly_adapters(model, r"\d\.0", modules_to_save=["1.0"]) == ["0.0"]
    add_butterfly_adapters(model, "2")
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    angles = {"0.0.butterfly_adapter.angles", "2.butterfly_adapter.angles"}
    assert trained == set(adapter_state_dict(model)) == angles | {"1.0.weight", "1.0.bias"}


@both
def test_hooks_stay_and_see_the_layers_own_input(change):
    model, x, seen = mlp(), torch.randn(3, 12), []
    handle = model[0].register_forward_hook(lambda _, args, y: seen.append((*args, y)))
    change(model, ["0"])
    y = model[0](x)
    handle.remove()
    model(x)
    assert len(seen) == 1 and seen[0][0] is x and seen[0][1] is y


@both
@pytest.mark.parametrize("target", ["linear1", "out_proj"])
@pytest.mark.parametrize("gradients", [False, True])
def test_one_layer_of_an_encoder_is_changed_alone(change, target, gradients):
    model, x = encoder().eval().requires_grad_(False), torch.randn(3, 6, 24)
    mask = torch.arange(6) >= torch.tensor([[6], [4], [2]])
    change(model.layers[1], [target])
    for parameter in model.layers[1].parameters():
        parameter.data += torch.randn_like(parameter) / 9
    with torch.set_grad_enabled(gradients):
        found, slow = (model.train(mode)(x, src_key_padding_mask=mask) for mode in (False, True))
    assert_agree(found[~mask], slow[~mask], 1e-5)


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
