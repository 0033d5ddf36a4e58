"""torch.fx and torch.jit.trace, called at other sizes than they have seen."""

import copy
import inspect
import io
import itertools
import pickle

import pytest
import torch
from catalogue import CATALOGUE, GAUSSIAN_PROCESSES, output, trained
from support import assert_agree, each_row_on, needs_jit, of_tensors, sample
from torch import fx, nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import structops
from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops._testing.table import OPERATORS
from structops.runtime.traceable import FUNCTIONS

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
each_row = each_row_on("cpu")
each_module = pytest.mark.parametrize("name", [n for n in CATALOGUE if n not in GAUSSIAN_PROCESSES])


class Calling(nn.Module):
    """Gives `function` its `parts`, and then `count` tensors."""

    def __init__(self, function, count, *parts):
        super().__init__()
        self.function, self.count, self.parts = function, count, nn.ModuleList(parts)

    def forward(self, tensors):
        return self.function(*self.parts, *(tensors[i] for i in range(self.count)))


def copies(graph):
    return [copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))]


def step(model, *inputs):
    """Its outputs, the gradients of its parameters, and its state afterwards."""
    torch.manual_seed(0)
    outputs = tree_leaves(model(*inputs))
    parameters = [x for _, x in sorted(model.named_parameters()) if x.requires_grad]
    loss = sum((y + 1).abs().pow(3).sum() for y in outputs)
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else ()
    return [*outputs, *grads, *model.buffers()]


def test_every_function_of_tensors_is_traceable():
    functions = filter(inspect.isfunction, (getattr(structops, n) for n in structops.__all__))
    for function in functions:
        first = next(iter(inspect.signature(function).parameters))
        assert function.__name__ in FUNCTIONS or first in ("model", "model_class", "module", "name")


# These rows call their operator through code that fx cannot trace. CALLS and the modules have them.
INDIRECT = "nn.", "affine_grid", "cubic_interpolation"


@each_row_on("cpu", rows=[row for row in OPERATORS if not row.name.startswith(INDIRECT)])
def test_fx_of_an_operator(row):
    function, tensors = of_tensors(row.function, sample(row), integers=True)
    graph = fx.symbolic_trace(Calling(function, len(tensors)))
    for batch in ((1,), (2, 3)):
        _, others = of_tensors(row.function, sample(row, batch=batch), integers=True)
        expected, grads = differentiate(function, others)
        assert_agree(differentiate(lambda *tensors: graph(tensors), others, grads)[0], expected, 0)


@each_module
def test_fx_of_a_module(name):
    inputs = CATALOGUE[name][1]()
    model = Calling(lambda module, *tensors: module(*tensors), len(inputs), trained(name))
    graph = fx.symbolic_trace(model)
    assert set(graph.parameters()) == set(model.parameters())
    assert graph.state_dict().keys() == model.state_dict().keys()
    for traced in copies(graph):
        own = copy.deepcopy(model)
        for training in (True, False):
            assert_agree(step(traced.train(training), inputs), step(own.train(training), inputs), 0)


@each_module
def test_fx_of_a_module_alone(name):
    module, inputs = trained(name), CATALOGUE[name][1]()
    own, graph = copy.deepcopy(module), fx.symbolic_trace(module)
    assert set(graph.parameters()) == set(module.parameters())
    for traced in copies(graph):
        assert_agree(step(traced.eval(), *inputs), step(own.eval(), *inputs), 0)


@pytest.mark.parametrize("name", GAUSSIAN_PROCESSES)
def test_fx_of_a_gaussian_process(name):
    inputs = CATALOGUE[name][1]()
    model = Calling(lambda module, x: module(x).to_dense(), 1, trained(name))
    assert_agree(fx.symbolic_trace(model)(inputs), model(inputs), 0)


CALLS = [
    ("Block2x2DiagProduct", lambda m, x: structops.twiddle_list_concat(m) * x.sum()),
    ("Block2x2DiagProduct", lambda m, x: m.factors[0](x) + m(x)),
    ("Butterfly", lambda m, x: x @ m.to_dense().T),
    ("Butterfly, complex", lambda m, x: m(x, conjugate=True)),
    ("LearnedNonlin", lambda m, x: m.total_variation() + m(input=x)),
    (
        "LearnedNonlin",
        lambda m, x: structops.cubic_interpolation([x.new_tensor([-1, 1, 3, 5])], m(x)[..., :1])[1],
    ),
    ("LegacyAffineGrid", lambda m, x: m(x) + structops.affine_grid(x, (x.shape[0], 1, 3, 2))),
    ("Monarch", lambda m, x: x @ m.to_dense().T + m.forward(x)),
    ("OrthogonalButterfly", lambda m, x: m.inverse(x) @ m.to_dense()),
    ("Permutation", lambda m, x: m.inverse(x)[..., structops.bit_reversal(x.shape[0])]),
    ("Transform, dct", lambda m, x: x @ m.to_dense()),
]


@pytest.mark.parametrize(("name", "function"), CALLS)
def test_fx_of_methods_and_other_calls(name, function):
    model, inputs = Calling(function, 1, trained(name)), CATALOGUE[name][1]()
    for traced in copies(fx.symbolic_trace(model)):
        assert_agree(step(traced, inputs), step(model, inputs), 0)


def test_fx_runs_hooks_once_for_each_call():
    model, x = nn.Sequential(structops.nn.Monarch(4, 4)), torch.randn(3, 4)
    prune.l1_unstructured(model[0], "weight1", 0.5)
    model[0].register_forward_hook(lambda module, args, y: 2 * y)
    assert_agree(step(fx.symbolic_trace(model), x), step(model, x), 0)


def test_fx_of_a_subclass():
    class Shifted(structops.nn.OrthogonalButterfly):
        def forward(self, input):
            return super().forward(input) + 1

    x = torch.randn(3, 4)
    for model in (Shifted(4), nn.Sequential(Shifted(4))):
        assert fx.symbolic_trace(model)(x).equal(x + 1)


def test_fx_gives_a_copy_its_own_matrix_function():
    def function(nonlin, linear, M):
        shift = M.mean()
        return structops.matrix_function(M, lambda x: nonlin(linear.weight[0] * x + shift).exp())

    model = Calling(function, 1, structops.nn.LearnedNonlin(1), nn.Linear(1, 1, bias=False))
    graphs, own = copies(fx.symbolic_trace(model)), copy.deepcopy(model)
    nn.init.zeros_(model.parts[1].weight)
    inputs = [torch.randn(3, 8).cov()]
    for graph in graphs:
        assert_agree(graph(inputs), own(inputs), 0)
        graph(inputs).sum().backward()
    own(inputs).sum().backward()
    for graph, (name, parameter) in itertools.product(graphs, own.named_parameters()):
        assert_agree(graph.get_parameter(name).grad, parameter.grad, 0)


@pytest.mark.full
def test_a_feature_extractor():
    from vision import torchvision

    model, x = torchvision.models.resnet18(), torch.randn(2, 3, 32, 32)
    structops.replace_activations(model, x)
    model.bn1, model.fc = structops.nn.ZCANorm(64, 8), structops.nn.Butterfly(512, 10)
    extraction = torchvision.models.feature_extraction
    assert {"bn1", "relu", "fc"} <= set(extraction.get_graph_node_names(model)[1])
    extractor, x = (
        extraction.create_feature_extractor(model, ["relu", "fc"]),
        torch.randn(3, 3, 40, 48),
    )
    for training in (True, False):
        found, model = extractor.train(training)(x), model.train(training)
        assert_agree(found.values(), [model.relu(model.bn1(model.conv1(x))), model(x)], 0)


def saved_and_loaded(traced):
    torch.jit.save(traced, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@needs_jit
@each_row
def test_a_trace_of_an_operator(row):
    def draw(batch, largest):
        args = sample(row, batch=(batch,), largest=largest)
        return of_tensors(row.function, args, integers=True)

    function, example = draw(1, 8)
    traced = saved_and_loaded(torch.jit.trace(function, example))
    _, others = draw(5, 8)
    expected, grads = differentiate(function, others)
    assert_agree(differentiate(traced, others, grads)[0], expected)


@needs_jit
@pytest.mark.full
@each_row
def test_a_trace_at_any_sizes(row):
    def draw(batch, seed):
        args = row.sample(Source(torch.float64, (batch,), seed=seed))
        return of_tensors(row.function, args, integers=True)

    compared = 0
    for function, example in itertools.starmap(draw, itertools.product((1, 3), range(3))):
        traced = torch.jit.trace(function, example)
        for _, others in itertools.starmap(draw, itertools.product((0, 1, 4), range(5))):
            try:
                expected = function(*others)
            except (TypeError, ValueError, IndexError, AttributeError, RuntimeError):
                continue  # they do not suit the example's options
            torch.testing.assert_close(traced(*others), expected, equal_nan=True)
            compared += 1
    assert compared >= 18


def cut(inputs, *sizes):
    index = tuple(map(slice, sizes))
    return tuple(x[index] if x.is_floating_point() else x[index].clamp(max=1) for x in inputs)


@needs_jit
@each_module
@pytest.mark.parametrize("training", [True, False])
def test_a_trace_of_a_module(name, training):
    module, inputs = trained(name), CATALOGUE[name][1]()
    output(module, inputs)
    example = cut(inputs, 1, 1) if name.endswith(("LSTM", "GRU")) else cut(inputs, 1)
    traced = torch.jit.trace(module.train(training), example, check_trace=not training)
    own = copy.deepcopy(module)
    assert_agree(step(traced, *inputs), step(own, *inputs), 8 * torch.finfo().eps)


SIZED = {
    "grid": (
        lambda x: structops.affine_grid(x[:, 0, :2, :3], x.size()),
        (1, 1, 4, 4),
        (3, 2, 5, 7),
    ),
    "scale": (lambda x: structops.hadamard_transform(x, x.shape[-1] ** -0.5), (1, 4), (3, 16)),
    "draws": (lambda x: structops.nce_loss(x, -x.abs()), (2, 3), (4, 9)),
    "order": (lambda x: x[structops.bit_reversal(x.shape[0])], (4,), (16,)),
    "rank": (lambda x: structops.top_eigh(x.cov(), x.shape[0] - 1).eigenvalues, (3, 9), (5, 9)),
    "function": (lambda x: structops.matrix_function(x.cov(), torch.exp), (3, 9), (5, 9)),
    "broadcast": (lambda x: structops.baddbmm(x[:1], x, x[:1]), (1, 2, 2), (3, 40, 40)),
    "inplace": (
        lambda x: [structops.baddbmm(y := 2 * x, x, x, inplace=True), y][1],
        (2, 2),
        (3, 3),
    ),
    "whitening": (structops.nn.ZCANorm(2).eval(), (1, 2, 1, 1), (3, 2, 4, 5)),
}


@needs_jit
@pytest.mark.parametrize(("function", "example", "other"), SIZED.values(), ids=SIZED)
def test_a_trace_follows_sizes(function, example, other):
    traced, x = torch.jit.trace(function, torch.randn(example)), torch.randn(other)
    assert_agree(traced(x), function(x), 8 * torch.finfo().eps)


@needs_jit
def test_a_trace_follows_packed_lengths():
    def function(module, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, h = module(packed)
        return y.data, h

    model = Calling(function, 2, trained("VarGRU"))
    traced = torch.jit.trace(model, ([torch.randn(3, 4, 3), torch.tensor([2, 4, 1])],))
    for lengths in ([1, 2], [3, 7, 1, 5]):
        inputs = [torch.randn(len(lengths), 7, 3), torch.tensor(lengths)]
        assert_agree(traced(inputs), model(inputs), 0)


@needs_jit
def test_a_trace_keeps_autocast():
    layer, x = structops.nn.Butterfly(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu", cache_enabled=False):
        traced, expected = torch.jit.trace(layer, x), layer(x)
    assert_agree(traced(x), expected, 0)


@needs_jit
def test_a_traced_training_step_of_whitening_needs_two_values():
    traced = torch.jit.trace(structops.nn.ZCANorm(2), torch.randn(3, 2), check_trace=False)
    with pytest.raises(RuntimeError, match="2 or more values per channel"):
        traced(torch.randn(1, 2))


@needs_jit
@pytest.mark.parametrize("name", GAUSSIAN_PROCESSES)
def test_a_trace_of_a_gaussian_process_is_refused(name):
    model = Calling(lambda module, x: module(x).to_dense(), 1, trained(name))
    with pytest.raises(NotImplementedError, match=f"{name} cannot be traced"):
        torch.jit.trace(model, (CATALOGUE[name][1](),))
