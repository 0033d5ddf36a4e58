"""What every public module promises."""

import copy
import io
import pickle
import re

import pytest
import torch
from support import assert_agree, needs_gpu

from structops._testing.table import MODULES

pytestmark = pytest.mark.parametrize("row", MODULES, ids=lambda row: row.title)


def input_for(row, dtype=torch.float32):
    return torch.randn(3, *row.input_shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def trained(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.125)
    return module


def precisions(module):
    return {parameter.real.dtype for parameter in module.parameters()}


def test_copies_give_the_same_output(row):
    module, x = trained(row.build()), input_for(row)
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    loaded = row.build()
    assert not loaded(x).equal(module(x))
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in (loaded, pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert other(x).equal(module(x)) and repr(other) == repr(module)


def test_repr_has_the_arguments(row):
    assert repr(row.build()).startswith(row.title.split()[0])
    assert re.search(rf"[=(]{row.input_shape[0]}", repr(row.build()))


def test_reset_parameters_sets_them_all_anew_and_follows_the_seed(row):
    torch.manual_seed(0)
    module = row.build()
    first = copy.deepcopy(module.state_dict())
    module.reset_parameters()
    state = module.state_dict().items()
    nonzero = [
        (name, value) for name, value in state if value.any() and "gain" not in name
    ] or state
    assert {first[name].equal(value) for name, value in nonzero} == {not row.random}
    torch.manual_seed(0)
    trained(module)(input_for(row))
    module.reset_parameters()
    assert all(first[name].equal(value) for name, value in module.state_dict().items())


def test_meta_device(row):
    with torch.device("meta"):
        implicit = row.build()
    for module in (row.build(device="meta"), implicit, row.build().to("meta")):
        assert all(parameter.is_meta for parameter in module.parameters())
        shape = module(input_for(row).to("meta")).shape
        module.to_empty(device="cpu").reset_parameters()
        y = module(input_for(row))
        assert y.shape == shape and y.isfinite().all()


@pytest.mark.parametrize(
    "convert",
    [lambda m: m.to(torch.float64), lambda m: m.double(), lambda m: m.to("cpu", torch.float64)],
    ids=["to", "double", "to device"],
)
def test_a_real_dtype_sets_the_precision_and_loses_nothing(row, convert):
    module = row.build()
    x = input_for(row).cumsum(1)  # the leading components of white noise are ill-conditioned
    expected = module(x)
    expected.abs().sum().backward()
    convert(torch.nn.Sequential(module))
    assert precisions(module) == precisions(row.build(dtype=torch.float64)) == {torch.float64}
    assert all(parameter.grad.dtype == parameter.dtype for parameter in module.parameters())
    found = module(x.double())
    assert found.dtype == row.build(dtype=torch.float64)(x.double()).dtype
    assert_agree(found.to(expected.dtype), expected, 1e-6)
    assert module.float()(x).equal(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_autocast(row, dtype):
    module = row.build()
    expected = module(input_for(row))
    with torch.autocast("cpu", dtype=dtype):
        cast = module(input_for(row))
    halved = module.to(dtype)(input_for(row, dtype))
    assert halved.dtype == (expected.dtype if expected.is_complex() else dtype)
    assert halved.dtype == row.build(dtype=dtype)(input_for(row, dtype)).dtype
    for found in (cast, halved):
        assert_agree(found.to(expected.dtype), expected, 4 * torch.finfo(dtype).eps)


def test_compile_export_and_per_sample_gradients(row):
    module, x = row.build(), input_for(row)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    parameters = dict(module.named_parameters())

    def gradients(f, x):
        return torch.autograd.grad(f(x).abs().sum(), list(parameters.values()))

    assert_agree(gradients(compiled, x), gradients(module, x), 1e-6)
    assert_agree(torch.export.export(module, (x,)).module()(x), module(x), 0)

    module.eval()  # or samples would share their statistics

    def loss(parameters, x):
        return torch.func.functional_call(module, parameters, (x,)).abs().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    assert_agree([grad[1] for grad in per_sample.values()], gradients(module, x[1]), 1e-5)


@needs_gpu
def test_on_a_gpu(row):
    module, x = row.build(), input_for(row)
    moved, built = copy.deepcopy(module).cuda(), row.build(device="cuda")
    assert built(x.cuda()).isfinite().all()
    built.load_state_dict(module.state_dict())
    expected = module(x)
    expected.abs().sum().backward()
    for other in (moved, built):
        found = other(x.cuda())
        found.abs().sum().backward()
        assert_agree(found.cpu(), expected, 1e-6)
        for theirs, ours in zip(other.parameters(), module.parameters(), strict=True):
            assert_agree(theirs.grad.cpu(), ours.grad, 1e-5)
        with torch.autocast("cuda"):
            assert_agree(other(x.cuda()).to("cpu", expected.dtype), expected, 2**-8)
        with pytest.raises(ValueError, match=r"^input must be on the device"):
            other(x)


def test_bad_input(row):
    module = row.build()
    for bad in (torch.ones(3, 7), torch.ones(())):
        with pytest.raises(ValueError, match=r"^input must have shape"):
            module(bad)
    for bad in ([1.0], input_for(row, torch.float64), input_for(row, torch.int64)):
        with pytest.raises(TypeError, match=r"^input must"):
            module(bad)
    with pytest.raises(TypeError, match=r"^dtype must"):
        row.build(dtype=torch.int32)
