"""Files from torch.onnx.export, run in onnxruntime at other sizes than the example's."""

import pytest
import torch
from catalogue import CATALOGUE, GAUSSIAN_PROCESSES, output, trained
from support import ROWS, assert_agree, needs_jit, of_tensors, positions, python, sample
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

import structops
from structops._testing.table import OPERATORS

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

TOLERANCE = 32 * torch.finfo(torch.float32).eps
EXPORTED = [row.title for row in OPERATORS if "ONNX" not in row.exceptions]
REFUSED = [row.title for row in OPERATORS if "ONNX" in row.exceptions]
MODULES = [name for name in CATALOGUE if name not in GAUSSIAN_PROCESSES]
BATCH, SEQUENCE = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


def each(names, *quick):
    """All the names, of which CI runs the `quick` ones."""
    marks = {name: [] if name in quick else [pytest.mark.full] for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


class Calling(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *tensors):
        return self.function(*tensors)


def as_pairs(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def exported(module, example, shapes=None):
    """The file as a function. Its `model` is the file's contents."""
    if isinstance(module, Calling) and shapes:
        shapes = (tuple(shapes),)
    program = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

    def run(*tensors):
        names = [value.name for value in program.model.graph.inputs]
        feed = {name: as_pairs(x).numpy() for name, x in zip(names, tensors, strict=True)}
        return [torch.from_numpy(y) for y in session.run(None, feed)]

    run.model = program.model
    return run


def check(module, example, shapes, *calls):
    run = exported(module.eval(), example, shapes)
    for tensors in calls:
        assert_agree(run(*tensors), list(map(as_pairs, tree_leaves(module(*tensors)))), TOLERANCE)
    return run


def call_of(row, dtype=torch.float32, **options):
    return of_tensors(row.function, sample(row, dtype, largest=4, **options), integers=True)


# An example of size 1 is the harder case: a question about it may fix the size.
each_example = pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.full)])


@each_example
@each(EXPORTED, "ks_multiply", "interp_matmul", "affine_grid")
def test_an_operator_at_another_batch(name, size):
    row, args = ROWS[name], sample(ROWS[name], largest=4)
    dims = row.batch_dims(*args)
    shapes = [None if dims[i] is None else {dims[i]: Dim.DYNAMIC} for i in positions(args, True)]
    function, example = call_of(row, batch=(size,))
    others = [call_of(row, batch=(batch,), seed=1)[1] for batch in (1, 7)]
    check(Calling(function), example, shapes, *others)


# A module's row calls what lies beneath it, and it is the module that makes the pairs.
@each([k for k in EXPORTED if torch.complex64 in ROWS[k].dtypes and not k.startswith("nn.")])
def test_complex_arguments_are_pairs(name):
    function, example = call_of(ROWS[name], torch.complex64)
    check(Calling(function), example, None, call_of(ROWS[name], torch.complex64, seed=1)[1])


@each(REFUSED, "sqrtm")
def test_the_others_are_refused_by_name(name):
    function, example = call_of(ROWS[name])
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{ROWS[name].name} cannot be exported"):
        exported(Calling(function).eval(), example)


def rebuilt(y):
    """`y`, unless the exporter has lost track of a size, and taken the example's."""
    return y.flatten().reshape(y.shape)


def resized(x, sizes):
    for dim, size in enumerate(sizes):
        x = x.index_select(dim, torch.randint(x.shape[dim], (size,)))
    return x + torch.rand_like(x) if x.is_floating_point() else x.clamp(max=sizes[-1])


@each_example
@each(MODULES, "LearnedNonlin", "PCADenoise", "Transform, dst", "VarLSTM")
def test_a_module_at_another_batch_and_length(name, size):
    torch.manual_seed(0)
    module, example = trained(name), CATALOGUE[name][1]()
    output(module, example)  # which moves any running statistics
    shape = SEQUENCE if name.endswith(("LSTM", "GRU")) else BATCH
    example, *calls = [
        tuple(resized(x, sizes[: len(shape)]) for x in example)
        for sizes in [(size, size), (1, 1), (7, 9)]
    ]
    model = Calling(lambda *x: [rebuilt(as_pairs(y)) for y in tree_leaves(module(*x))], module)
    run = check(model, example, [shape] * len(example), *calls)
    dtypes = {str(value.dtype) for node in run.model.graph for value in node.outputs}
    assert "DOUBLE" not in dtypes or "ermutation" in repr(module)  # whose buffer is in float64


@each(GAUSSIAN_PROCESSES)
def test_gaussian_processes_are_refused(name):
    module = trained(name)
    model = Calling(lambda x: module(x).to_dense(), module).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{name} cannot be exported"):
        exported(model, CATALOGUE[name][1]())


@each(["Butterfly", "Butterfly, complex", "Monarch", "OrthogonalButterfly", "Transform, dct"])
def test_dense_matrices(name):
    module = trained(name)
    model = Calling(lambda x: module.to_dense() * x, module)
    check(model, (torch.rand(1),), None, [torch.rand(1)])


@pytest.mark.full
@pytest.mark.parametrize("increasing", [True, False])
def test_a_butterfly_of_several_blocks_and_its_transpose(increasing):
    layer = structops.nn.Butterfly(100, 200, False, increasing_stride=increasing, nblocks=2)
    model = Calling(lambda x: layer(layer(x), transpose=True), layer)
    check(model, (torch.randn(2, 3, 100),), [SEQUENCE], [torch.randn(5, 4, 100)])


@each(["VarGRU", "VarSkipLSTM"])
def test_a_state_and_a_mask(name):
    module, lstm = trained(name), name.endswith("LSTM")

    def draw(B, T):
        skips = [torch.randint(T + 1, (B, T))] * lstm
        return torch.rand(B, T, 3), *skips, torch.rand(4, B, 2), (torch.rand(B, T) < 0.7).long()

    def call(*tensors):
        *inputs, h, mask = tensors
        return module(*inputs, (h, 2 * h) if lstm else h, mask=mask)

    shapes = [SEQUENCE] * (1 + lstm) + [{1: Dim.DYNAMIC}, SEQUENCE]
    check(Calling(call, module), draw(3, 5), shapes, draw(6, 11))


@pytest.mark.full
def test_packed_sequences_are_refused():
    module = trained("VarGRU")
    model = Calling(lambda x, sizes: module(PackedSequence(x, sizes))[1], module).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="Pad it, and give a mask"):
        exported(model, (torch.rand(3, 3), torch.tensor([2, 1])))


@pytest.mark.full
def test_images_of_another_size():
    norm, nonlin = structops.nn.ZCANorm(4, 2), structops.nn.LearnedNonlin(4, init="silu")
    norm(torch.randn(8, 4, 3, 3).cumsum(1))

    def call(x, theta):
        return nonlin(norm(x)), structops.affine_grid(theta, x.size(), True)

    def draw(N, H, W):
        return torch.randn(N, 4, H, W), torch.randn(N, 2, 3)

    shapes = [dict.fromkeys([0, 2, 3], Dim.DYNAMIC), BATCH]
    check(Calling(call, norm, nonlin), draw(2, 5, 6), shapes, draw(3, 9, 7), draw(1, 1, 2))


@pytest.mark.full
def test_many_rows_and_other_numbers_of_indices():
    def draw(rows, K):
        return torch.rand(rows, 6), torch.randint(9, (rows, K))

    check(trained("IndexLinear"), draw(2, 3), [BATCH, SEQUENCE], draw(200_000, 4))


@pytest.mark.full
def test_an_activation_keeps_nan_and_infinity():
    layer, x = structops.nn.LearnedNonlin(1), torch.tensor([torch.nan, -torch.inf, torch.inf, 1e38])
    [found] = exported(layer.eval(), (torch.zeros(4),))(x)
    torch.testing.assert_close(found, x.relu(), equal_nan=True)


@pytest.mark.full
@pytest.mark.parametrize("index", [-1, 9])
def test_a_bad_index_is_an_error_in_the_file(index):
    x, indices = CATALOGUE["IndexLinear"][1]()
    run = exported(trained("IndexLinear").eval(), (x, indices))
    with pytest.raises(Exception, match="out of data bounds"):
        run(x, torch.full_like(indices, index))


@pytest.mark.full
def test_a_transformer_with_adapters_and_replaced_layers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    block = model.encoder.layer[0].intermediate
    block.dense = structops.nn.Monarch(24, 40)
    block.intermediate_act_fn = structops.nn.LearnedNonlin(40, dim=-1, init="gelu")
    for name in structops.add_butterfly_adapters(model, ["query", "value"]):
        for parameter in model.get_submodule(name).parameters():
            nn.init.normal_(parameter, std=0.3)
    wrapper = Calling(lambda words: model(words).last_hidden_state, model)
    check(wrapper, (torch.randint(50, (2, 5)),), [SEQUENCE], [torch.randint(50, (3, 11))])


@each(["Monarch", "LearnedNonlin", "VarSkipGRU"], "Monarch")
def test_an_exported_program_keeps_its_operators_until_it_is_converted(name):
    module, example = trained(name).eval(), CATALOGUE[name][1]()
    shape = SEQUENCE if name.endswith(("LSTM", "GRU")) else BATCH
    program = torch.export.export(module, example, dynamic_shapes=[shape] * len(example))
    assert "torch.ops.structops." in str(program.graph)
    others = [resized(x, (7, 9)[: len(shape)]) for x in example]
    assert_agree(exported(program, ())(*others), tree_leaves(module(*others)), TOLERANCE)


@pytest.mark.full
def test_whitening_needs_the_module_in_eval_mode():
    module, example = trained("ZCANorm"), CATALOGUE["ZCANorm"][1]()
    refused = pytest.raises(torch.onnx.OnnxExporterError, match=r"ZCANorm cannot .* in eval mode")
    with pytest.warns(UserWarning, match="training mode"), refused:
        exported(module, example)
    with pytest.raises(torch.onnx.OnnxExporterError, match="not an ExportedProgram"):
        exported(torch.export.export(module.eval(), example), ())


@pytest.mark.full
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model = nn.Sequential(trained("Butterfly"), structops.nn.ZCANorm(19))
    model(torch.rand(50, 6))
    with mode():
        check(model, (torch.rand(2, 6),), [BATCH], [torch.rand(5, 6)])


@needs_jit
@pytest.mark.parametrize("module", [structops.nn.Butterfly(4, 4), Calling(structops.sqrtm)])
def test_the_older_exporter_is_refused(module, tmp_path):
    with pytest.raises(NotImplementedError, match="dynamo=False is not supported"):
        torch.onnx.export(module, (torch.eye(4),), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.full
def test_importing_structops_imports_no_onnx():
    code = "import sys, structops; print([m for m in sys.modules if m.startswith('onnx')])"
    assert python("-c", code).stdout == "[]\n"
