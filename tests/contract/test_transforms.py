"""torch.func, the compiler, export, and tensors without data."""

import pytest
import torch
from support import (
    HARDWARE,
    assert_agree,
    each_row_in,
    each_row_on,
    environment,
    exports_a_jvp,
    kernels_run_by,
    of_tensors,
    positions,
    private_calls,
    python,
    sample,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jacrev, jvp, vmap

from structops._testing.check import differentiate, map_tensors, on_device
from structops._testing.table import OPERATORS
from structops.runtime.rules import as_tuple

# The transforms end in the same kernels whatever the device, so the emulator would add nothing.
each_row = each_row_on(*HARDWARE)
FIRST_OF_FAMILY = list({row.family: row for row in reversed(OPERATORS)}.values())
WITHOUT_VARIANTS = [row for row in OPERATORS if not row.variant]


@pytest.fixture(autouse=True)
def forget_compiled_graphs():
    torch.compiler.reset()


def both(row, dtype=torch.float64):
    args = sample(row, dtype, largest=4)
    function, tensors = of_tensors(lambda *args: as_tuple(row.function(*args)), args)
    return function, of_tensors(lambda *args: as_tuple(row.oracle(*args)), args)[0], tensors


@each_row_in(torch.float64, torch.complex128, on=HARDWARE)
def test_vmap_over_each_argument(row, dtype):
    function, _, tensors = both(row, dtype)
    for k, tensor in enumerate(tensors):

        def of_one(value, k=k):
            return function(*tensors[:k], value, *tensors[k + 1 :])

        looped = zip(of_one(tensor), of_one(2 * tensor), strict=True)
        found = vmap(of_one, in_dims=-1)(torch.stack([tensor, 2 * tensor], -1))
        assert_agree(found, [torch.stack(pair) for pair in looped])


@each_row_in(torch.float64, torch.complex128, on=HARDWARE)
def test_grad_and_jvp(row, dtype):
    function, oracle, tensors = both(row, dtype)

    def loss(f):  # not the squares, whose sum is constant for a unit vector
        return lambda *tensors: sum((y + 1).abs().pow(4).sum() for y in f(*tensors))

    every = tuple(range(len(tensors)))
    assert_agree(grad(loss(function), every)(*tensors), grad(loss(oracle), every)(*tensors))
    tangents = tuple(tensor.flip(-1) for tensor in tensors)
    assert_agree(jvp(function, tensors, tangents)[1], jvp(oracle, tensors, tangents)[1])


@each_row
def test_jacrev(row):
    function, oracle, tensors = both(row)
    every = tuple(range(len(tensors)))
    expected = torch.autograd.functional.jacobian(oracle, tensors)
    for found, truth in zip(jacrev(function, every)(*tensors), expected, strict=True):
        assert_agree(found, truth)


def check_compiled(row, dtype, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(row.function, fullgraph=True, backend=counter, dynamic=True)
    counts = set()  # a float argument makes the first compilation start over
    for batch in (13, 19):  # unlike any other size, which the compiler would tie it to
        args = sample(row, dtype, batch=(batch,))
        expected, grads = differentiate(row.function, args)
        assert_agree(differentiate(compiled, args, grads)[0], expected, 8 * torch.finfo(dtype).eps)
        counts.add(counter.frame_count)
    assert counts in ({1}, {2})
    eager = kernels_run_by(lambda: differentiate(row.function, args))
    assert kernels_run_by(lambda: differentiate(compiled, args)) == eager


@each_row_in(torch.float32, torch.complex64, on=HARDWARE, quick=WITHOUT_VARIANTS)
def test_compile_with_a_dynamic_batch(row, dtype):
    check_compiled(row, dtype, "aot_eager")


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@each_row_on(*HARDWARE, quick=FIRST_OF_FAMILY)
def test_inductor(row):
    check_compiled(row, torch.float32, "inductor")


@each_row_on(*HARDWARE, rows=FIRST_OF_FAMILY, quick=FIRST_OF_FAMILY[:1])
def test_a_compiled_call_can_be_the_first_of_a_process(row):
    code = f"""
import torch
from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops._testing.table import OPERATORS
[row] = [row.on({row.device!r}) for row in OPERATORS if row.title == {row.title!r}]
args = row.sample(Source(torch.float64))
found, grads = differentiate(torch.compile(row.function, fullgraph=True, backend="aot_eager"), args)
torch.testing.assert_close(found, differentiate(row.oracle, args, grads)[0])
print("agree")
"""
    env = environment(row.device, STRUCTOPS_BACKEND="native")
    assert python("-c", code, env=env).stdout == "agree\n"


@each_row
def test_export(row, request):
    if row.title == "matrix_function":
        request.applymarker(exports_a_jvp)
    args = sample(row, batch=(5,))
    function, tensors = of_tensors(row.function, args, integers=True)

    class Wrapper(torch.nn.Module):
        def forward(self, tensors):
            return function(*tensors)

    batch, dims = torch.export.Dim("batch"), row.batch_dims(*args)
    shapes = tuple(None if dims[i] is None else {dims[i]: batch} for i in positions(args, True))
    shapes, other_batch = (None, 5) if "Export" in row.exceptions else ((shapes,), 7)
    program = torch.export.export(Wrapper(), (tensors,), dynamic_shapes=shapes)
    assert row.plain or f"structops.{row.kernels[0]}." in str(program.graph)
    _, others = of_tensors(row.function, sample(row, batch=(other_batch,), seed=1), integers=True)
    assert_agree(program.module()(others), function(*others))


@each_row_in(torch.float32, torch.complex128, on=HARDWARE)
def test_opcheck(row, dtype, each_backend):
    if row.variant or row.plain:
        pytest.skip("it has no operator of its own")
    operator, args, _ = private_calls(row, sample(row, dtype, largest=4)).forward[-1]
    results = torch.library.opcheck(
        operator, map_tensors(lambda x: x.detach().requires_grad_(), args)
    )
    assert set(results.values()) == {"SUCCESS"}


@each_row
def test_meta_tensors(row):
    args = sample(row)
    expected, grads = differentiate(row.function, args)
    on_meta = (on_device(values, "meta") for values in (args, grads))
    found, _ = differentiate(row.function, *on_meta)
    assert [(y.shape, y.dtype, y.is_meta) for y in found] == [
        (y.shape, y.dtype, True) for y in expected
    ]


@each_row
def test_inference_mode(row, each_backend):
    args = map_tensors(torch.Tensor.requires_grad_, sample(row))
    with torch.inference_mode():
        found = as_tuple(row.function(*args))
        again = row.function(*map_tensors(torch.clone, args))
    assert not any(y.requires_grad for y in found)
    assert_agree(found, row.function(*args), 0)
    assert_agree(again, found, 0)
