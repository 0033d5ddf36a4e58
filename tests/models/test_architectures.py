"""The whole way, from a pretrained model to a saved one, on many architectures."""

import copy
import warnings

import pytest
import torch
from architectures import ARCHITECTURES, HUGGING_FACE, pretrained, run
from support import assert_agree
from torch import nn
from vision import torchvision

import structops

each = pytest.mark.parametrize("name", ARCHITECTURES)


@pytest.fixture(autouse=True)
def nothing_is_skipped_or_shared():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "structops")
        yield


def step(model, example):
    """Moves every parameter that is trained, and returns the names of those without a gradient."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    y = run(model, example)
    (y * torch.randn_like(y)).sum().backward()
    torch.optim.Adam(trained.values(), 0.02).step()
    return [name for name, p in trained.items() if p.grad is None or not p.grad.any()]


def changed_in_all_ways(name):
    base, example = pretrained(name)
    model = copy.deepcopy(base)
    linear = structops.add_butterfly_adapters(copy.deepcopy(base), "all-linear")
    if linear[1:]:
        structops.replace_linear(model, [linear.pop(len(linear) // 2)], groups=2)
    structops.add_butterfly_adapters(model, linear)
    structops.replace_activations(model, example)
    for module in model.modules():
        if isinstance(module, structops.nn.Monarch):
            module.weight.requires_grad = True
        module.training = isinstance(module, nn.BatchNorm2d)
    step(model, example)
    return model.eval(), example


@each
def test_every_adapter_gets_a_gradient_and_merging_keeps_the_outputs(name):
    base, example = pretrained(name)
    model = copy.deepcopy(base)
    names = structops.add_butterfly_adapters(model, "all-linear")
    assert_agree(run(model, example), run(base, example), 1e-5)
    assert step(model, example) == []
    adapted = run(model, example)
    assert not adapted.allclose(run(base, example), rtol=1e-4)
    with torch.no_grad():
        assert_agree(run(model, example), adapted, 1e-5)
    assert structops.merge_adapters(model) == names
    assert_agree(run(model, example), adapted, 1e-5)
    assert repr(model) == repr(base) and model.state_dict().keys() == base.state_dict().keys()


@each
def test_monarch_layers_of_one_group_keep_the_outputs(name):
    base, example = pretrained(name)
    model = copy.deepcopy(base).requires_grad_(False)
    if name == "Falcon":
        with pytest.raises(ValueError, match="its own forward"):
            structops.replace_linear(model, "all-linear")
        return
    for layer in structops.replace_linear(model, "all-linear", groups=1):
        model.get_submodule(layer).weight.requires_grad = True
    assert_agree(run(model, example), run(base, example), 1e-4)
    assert step(model, example) == []


@each
def test_activations_start_close_with_a_function_for_each_feature(name):
    base, example = pretrained(name)
    model = copy.deepcopy(base).requires_grad_(False)
    names = structops.replace_activations(model, example)
    errors = []
    for site in names:
        original = base.get_submodule(site)
        model.get_submodule(site).register_forward_hook(
            lambda _, args, y, f=original: errors.append((y - f(args[0].clone())).abs().max())
        )
    found, exact = run(model, example), name.endswith(("T5", "MobileNetV2", "ResNet-50"))
    assert max(errors) <= (0 if exact else 0.1)
    if exact:
        assert_agree(found, run(base, example), 1e-5)
    assert step(model, example) == []
    linears = [m for m in base.modules() if torch.is_tensor(getattr(m, "weight", None))]
    widths = {size for layer in linears for size in layer.weight.shape[:2]}
    assert all(set(model.get_submodule(site).layout.widths) <= widths - {1} for site in names)


@pytest.mark.parametrize("name", [n for n in ARCHITECTURES if n != "Falcon"])
def test_round_trips_are_exact(name, tmp_path):
    model, example = changed_in_all_ways(name)
    loaded = [copy.deepcopy(pretrained(name)[0])]
    structops.save_adapters(model, tmp_path / "adapters")
    structops.load_adapters(loaded[0], tmp_path / "adapters")
    if name in HUGGING_FACE:
        model.save_pretrained(tmp_path / "whole")
        loaded.append(structops.from_pretrained(type(model), tmp_path / "whole"))
        with pytest.raises(ValueError, match=r"structops\.from_pretrained"):
            type(model).from_pretrained(tmp_path / "whole")
    for other in loaded:
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_agree(run(other, example), run(model, example), 1e-6)
    flags = [{n: p.requires_grad for n, p in m.named_parameters()} for m in (model, loaded[0])]
    assert flags[0] == flags[1]


@pytest.mark.parametrize("name", ["torchvision ResNet-50", "torchvision Swin", "timm ViT"])
def test_feature_extraction(name):
    model, example = changed_in_all_ways(name)
    library = torchvision.models.feature_extraction
    last = library.get_graph_node_names(model)[1][-1]
    extractor = library.create_feature_extractor(model, {last: "y"}).eval()
    assert_agree(extractor(example["x"])["y"], run(model, example), 1e-5)
    assert set(extractor.parameters()) == set(model.parameters())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.full] * (n != "GPT-2"))
        for n in ARCHITECTURES
        if n != "Falcon"
    ],
)
def test_onnx(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, example = changed_in_all_ways(name)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.use_cache = False
    auto = torch.export.Dim.DYNAMIC
    shapes = {k: {0: auto, 1: auto} if "ids" in k else {0: auto} for k in example}
    torch.onnx.export(model, (), tmp_path / "m.onnx", kwargs=example, dynamic_shapes=shapes)
    other = {
        k: torch.cat([x, x[:1].flip(-1)])[:, : -2 if "ids" in k else None]
        for k, x in example.items()
    }
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    found = session.run(None, {k: x.numpy() for k, x in other.items()})[0]
    assert_agree(torch.tensor(found), run(model, other), 1e-4)
