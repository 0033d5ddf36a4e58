"""`add_hadamard_rotations`: outputs, parents that bypass a layer, saving and quantisers."""

import copy
import pickle
import warnings

import accelerate
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, pretrained, run
from support import assert_agree
from torch import nn

import structops
from structops import add_hadamard_rotations

BYPASSED = {
    "WavLM": {"q_proj", "k_proj", "v_proj", "out_proj"},
    "torchvision Swin": {"qkv", "proj"},
    "torchvision ViT": {"out_proj"},
}


def rotated(model, *args, **options):
    """The last names of the layers that are skipped."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        add_hadamard_rotations(model, *args, **options)
    skipped = [str(w.message) for w in caught if "structops skips" in str(w.message)]
    return {text.split(":")[0].rpartition(".")[2] for text in skipped}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 160), nn.ReLU(), nn.Linear(160, 32)), torch.randn(9, 96)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "Falcon"])
@pytest.mark.parametrize("with_example", [False, True])
def test_outputs_stay_and_just_the_bypassed_layers_are_skipped(name, with_example):
    base, example = pretrained(name)
    model = copy.deepcopy(base)
    assert rotated(model, "all-linear", example if with_example else None) == BYPASSED.get(
        name, set()
    )
    with torch.no_grad():
        assert_agree(run(model, example), run(base, example), 1e-5)


def test_torchs_encoder_in_evaluation_with_padding():
    base = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 20, batch_first=True), 2).eval()
    model, x, padding = copy.deepcopy(base), torch.randn(2, 5, 12), torch.eye(2, 5).flip(1) > 0
    expected = base(x, src_key_padding_mask=padding)
    assert rotated(model, "all-linear") == {"out_proj"}
    with torch.no_grad():
        assert_agree(model(x, src_key_padding_mask=padding), expected, 1e-5)


def multiply(layer, x):
    return x @ layer.weight.T


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)


class Direct(Parent):
    def forward(self, x):
        return F.linear(self.layer(x), self.layer.weight)


class ByAnotherName(Parent):
    def forward(self, x):
        return self.inner(x)

    def inner(self, x):
        return sum(x @ each.weight.T for each in self.children())


class ByHelper(Parent):
    def forward(self, x):
        return multiply(self.layer, x)


class WithoutHooks(Parent):
    def forward(self, x):
        return self.layer.forward(x)


class InAList(Parent):
    def forward(self, x):
        return [*self.children()][0].forward(x)  # noqa: RUF015


class InTraining(Parent):
    def forward(self, x):
        return F.linear(x, self.layer.weight) if self.training else self.layer(x)


class Tied(Parent):
    def forward(self, x):
        return self.layer(x)

    def decode(self, z):
        return z @ self.layer.weight


class Hidden(Parent):
    def forward(self, x):
        return x @ self.layer.get_parameter("weight")


class Harmless(Parent):
    def forward(self, x):
        return self.layer(x.to(self.layer.weight))

    def init_weights(self):
        nn.init.eye_(self.layer.weight)


@pytest.mark.parametrize(
    "kind", [Direct, ByAnotherName, ByHelper, WithoutHooks, InAList, InTraining, Tied]
)
@pytest.mark.parametrize("example", [None, torch.ones(6)], ids=["by code", "by example"])
def test_a_bypassed_layer_is_refused_and_nothing_changes(kind, example):
    model = kind()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"^model must have .* got layer: its parent .* weight"):
        add_hadamard_rotations(model, ["layer"], example)
    assert_agree(list(model.state_dict().values()), list(before.values()), 0)
    assert not model.layer._forward_pre_hooks and not model.layer._forward_hooks


def test_an_example_finds_a_hidden_read_and_neither_finds_a_harmless_one():
    with pytest.raises(ValueError, match="its parent may use its weight"):
        add_hadamard_rotations(Hidden(), ["layer"], torch.ones(6))
    assert add_hadamard_rotations(Harmless(), ["layer"], torch.ones(6)) == ["layer"]


def test_a_resized_head_keeps_its_rotation_and_another_layer_gets_none():
    model, example = pretrained("Llama")
    model, plain = copy.deepcopy(model), copy.deepcopy(model.lm_head)
    expected, size = run(model, example), plain.out_features
    add_hadamard_rotations(model, ["lm_head"])
    model.resize_token_embeddings(size + 8, mean_resizing=False)
    assert_agree(run(model, example)[..., :size], expected, 1e-5)
    model.lm_head = plain
    assert_agree(run(model, example), expected, 1e-5)


def test_peft_and_rotations_refuse_each_other():
    import peft

    (first, x), (second, _), config = mlp(), mlp(), peft.LoraConfig(target_modules=["0"])
    add_hadamard_rotations(first, "all-linear")
    with pytest.raises(ValueError, match=r"^peft must get a plain layer"):
        peft.get_peft_model(first, config)
    with pytest.raises(ValueError, match="its parent may use its weight"):
        add_hadamard_rotations(peft.get_peft_model(second, config), ["base_layer"], x)


def test_training_is_not_lost_by_saving_a_quantised_model(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    (model, x), (base, _) = mlp(), mlp()
    add_hadamard_rotations(model.requires_grad_(False), "all-linear")
    trained = copy.deepcopy(model)
    trained[2].weight.data += 1e-3
    for each in (model, trained):
        quantize_(each, Int8WeightOnlyConfig(set_inductor_config=False))
    with pytest.raises(ValueError, match=r"^model must be saved before .* 2.weight"):
        structops.save_adapters(trained, tmp_path)
    structops.save_adapters(model, tmp_path)
    structops.load_adapters(base, tmp_path)
    quantize_(base, Int8WeightOnlyConfig(set_inductor_config=False))
    assert_agree(base(x), model(x), 1e-6)


def test_a_process_that_unpickles_it_follows_swaps():
    add_hadamard_rotations(model := mlp()[0], "all-linear")
    file = pickle.dumps(model)
    structops.models.rotated._follow_swaps.cache_clear()
    pickle.loads(file)
    assert structops.models.rotated._follow_swaps.cache_info().currsize == 1


def test_the_weight_is_folded_and_later_hooks_see_the_rotated_input():
    (base, x), seen = mlp(), []
    model = copy.deepcopy(base)
    assert add_hadamard_rotations(model, ["0"], block_size=48) == ["0"]
    model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(x).sum().backward()
    R = model[0].hadamard_rotation.to_dense()
    assert type(model[0]) is nn.Linear and model[0].weight.grad.any() and not R[:48, 48:].any()
    assert_agree([model[0].weight, seen[0]], [base[0].weight @ R.T, x @ R.T], 1e-6)


def test_what_it_refuses():
    model, _ = mlp()
    with pytest.raises(ValueError, match=r"^block_size must divide the 160 inputs of 2, got 48"):
        add_hadamard_rotations(model, "all-linear", block_size=48)
    add_hadamard_rotations(model, ["0"])
    structops.add_butterfly_adapters(model, ["2"])
    for change, target in [
        (add_hadamard_rotations, "0"),
        (add_hadamard_rotations, "2"),
        (structops.add_butterfly_adapters, "0"),
        (structops.replace_linear, "0"),
    ]:
        with pytest.raises(ValueError, match=r"it has an? (Hadamard rotation|adapter)"):
            change(model, [target])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_folder_loads_into_the_base_or_into_other_rotations(frozen, tmp_path):
    base, x = mlp()
    model, other = (copy.deepcopy(base.requires_grad_(not frozen)) for _ in range(2))
    for each in (model, other):
        add_hadamard_rotations(each, "all-linear")
    model[2].weight.data *= 2
    structops.save_adapters(model, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "structops_adapters.safetensors")
    assert ("0.weight" in saved) != frozen and "2.weight" in saved
    for each in (base, base, other):
        assert structops.load_adapters(each, tmp_path) == ["0", "2"]
        assert_agree(list(each.state_dict().values()), list(model.state_dict().values()), 1e-6)
        assert_agree(each(x), model(x), 1e-6)


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_hugging_face_saves_and_loads_it(name, tmp_path):
    base, example = pretrained(name)
    base.save_pretrained(tmp_path / "base")
    model = type(base).from_pretrained(tmp_path / "base").requires_grad_(False)
    add_hadamard_rotations(model, "all-linear")
    model.save_pretrained(tmp_path / "whole")
    structops.save_adapters(model, tmp_path / "signs")
    for folder in ("whole", "signs"):
        loaded = structops.from_pretrained(type(base), tmp_path / folder)
        assert run(loaded, example).equal(run(model, example))
    with pytest.raises(ValueError, match="structops changed this model"):
        type(base).from_pretrained(tmp_path / "whole")


def test_an_offloaded_model():
    base, x = mlp()
    model = accelerate.cpu_offload(copy.deepcopy(base), "cpu")
    add_hadamard_rotations(model, "all-linear")
    assert_agree(model(x), base(x), 1e-5)


def test_copies_graphs_and_files():
    import onnxruntime

    model, x = mlp()
    expected = model(x)
    add_hadamard_rotations(model.eval(), "all-linear")
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    for each in (
        pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace(model),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (x[:2],), dynamic_shapes=shapes).module(),
    ):
        assert_agree(each(x), expected, 1e-5)
    file = torch.onnx.export(model, (x[:2],), dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(file.model_proto.SerializeToString())
    [found] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_agree(torch.tensor(found), expected, 1e-5)


def test_torchao_quantises_it_also_by_swapping_layers():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
    from torchao.quantization.qat import QATConfig

    plain, x = mlp()
    x[:, 5] *= 300
    expected, config = plain(x), Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int8)
    add_hadamard_rotations(model := copy.deepcopy(plain), "all-linear")
    trained = copy.deepcopy(model)
    quantize_(plain, config), quantize_(model, config)
    error = (model(x) - expected).norm()
    assert error < 0.7 * (plain(x) - expected).norm()
    for step in ("prepare", "convert"):
        quantize_(trained, QATConfig(config, step=step))
        assert (trained(x) - expected).norm() < 1.5 * error
