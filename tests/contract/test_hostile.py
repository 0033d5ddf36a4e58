"""Extreme values and spoiled arguments, drawn by Hypothesis. They matter most under sanitizers."""

import math

import pytest
import torch
from layouts import LAYOUTS
from support import each_row_on, positions, private_calls, substitute

import structops
from structops._testing.check import differentiate
from structops._testing.rows import COMPLEX, REAL, Source
from structops._testing.table import OPERATORS
from structops.runtime.loader import find_kernel
from structops.runtime.rules import as_tuple

given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")
pytestmark = pytest.mark.fuzz

REFUSALS = ValueError, TypeError, IndexError
SEEDS = st.integers(0, 2**32)
BATCHES = st.tuples(st.integers(0, 40)) | st.lists(st.integers(1, 3), max_size=3).map(tuple)


def one_of(data, options):
    return data.draw(st.sampled_from(list(options)))


def drawn_sample(row, data, batches=BATCHES):
    dtype, largest = one_of(data, row.dtypes), one_of(data, [4, 16, 64])
    return row.sample(Source(dtype, data.draw(batches), largest, data.draw(SEEDS)))


def with_extremes(x, data):
    """A copy in which one, a few or all of the entries are at an edge of their dtype."""
    if x.is_floating_point() or x.is_complex():
        info = torch.finfo(x.dtype)
        edges = math.nan, math.inf, info.max, math.sqrt(info.max), info.tiny, info.tiny / 8, 0.0
        value = one_of(data, edges) * one_of(data, [1, -1])
    elif x.dtype == torch.bool:
        value = one_of(data, [False, True])
    else:
        info, beyond = torch.iinfo(x.dtype), int(x.max()) + 1 if x.numel() else 1
        value = one_of(data, [-1, 0, min(beyond, info.max), info.min, info.max])
    generator = torch.Generator().manual_seed(data.draw(SEEDS))
    order = torch.randperm(x.numel(), generator=generator).view(x.shape)
    return x.masked_fill(order < one_of(data, [1, 5, x.numel()]), value)


def laid_out(x, data):
    layouts = [name for name in LAYOUTS if name != "one number"]
    return LAYOUTS[one_of(data, layouts)](x) if x.dim() else x


def resized(x, data):
    if x.dim() == 0 or x.numel() == 0:
        return x[None]
    dim = data.draw(st.integers(0, x.dim() - 1))
    size = one_of(data, [0, 1, x.shape[dim] - 1, x.shape[dim] + 1, 2 * x.shape[dim]])
    return x.index_select(dim, torch.arange(size) % x.shape[dim])


def reshaped(x, data):
    changes = [x[None], x[..., None], x.flatten(), x.new_zeros(())]
    return one_of(data, changes + ([x[0], x.transpose(0, -1)] if x.dim() and len(x) else []))


def retyped(x, data):
    dtype = one_of(data, [*REAL, *COMPLEX, torch.int64, torch.int32, torch.uint8, torch.bool])
    return x.real.to(dtype)


def spoiled(value, argument, data):
    """Something else that the schema allows in this place."""
    if isinstance(argument.type, torch.OptionalType) and data.draw(st.integers(0, 4)) == 0:
        return None
    if isinstance(value, torch.Tensor):
        return one_of(data, [with_extremes, laid_out, resized, reshaped, retyped])(value, data)
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return one_of(data, [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e-320, 1e300])
    if isinstance(value, list):
        others = [[spoiled(last, argument, data), *value[1:]] for last in value[:1]]
        return one_of(data, [[], value[1:], value * 2, *others])
    if isinstance(value, int):
        huge = [] if argument.name.startswith("num_") else [2**62, 2**63 - 1]  # or it never ends
        return one_of(data, [-(2**63), -1, 0, 1, value // 2, value % 99 + 1, *huge])
    return value


def outcome(backend, function, *args):
    """The shapes and dtypes of the results, or the kind of refusal."""
    try:
        with structops.backend(backend):
            return [y if y is None else (y.shape, y.dtype) for y in as_tuple(function(*args))]
    except REFUSALS as error:
        assert " got " in str(error)
        return type(error)
    except RuntimeError as error:
        assert any(word in str(error) for word in ("allocate", "overflow"))
        return RuntimeError


def bits(args):
    tensors = [args[i].resolve_conj().resolve_neg() for i in positions(args, integers=True)]
    return [
        x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in tensors
    ]


@each_row_on("cpu")
@given(data=st.data())
def test_extreme_values_and_bad_indices_end_alike_on_both_paths(row, data):
    args = drawn_sample(row, data)
    for i in data.draw(st.sets(st.sampled_from(positions(args, integers=True)), min_size=1)):
        args = substitute(args, {i: laid_out(with_extremes(args[i], data), data)})
    before = bits(args)

    def step(*args):
        return tuple(differentiate(row.function, args)[0])

    assert outcome("native", step, *args) == outcome("torch", step, *args)
    assert all(map(torch.equal, bits(args), before))


@each_row_on("cpu", rows=[row for row in OPERATORS if not row.plain])
@given(data=st.data())
def test_private_operators_and_bindings_refuse_or_serve_any_arguments(row, data):
    calls = private_calls(row, drawn_sample(row, data, st.tuples(st.integers(1, 20))))
    operator, args, _ = one_of(data, calls.forward + calls.backward)
    args = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in args)
    for i in data.draw(st.lists(st.integers(0, len(args) - 1), min_size=1, max_size=3)):
        args = substitute(args, {i: spoiled(args[i], operator._schema.arguments[i], data)})
    before, expected = bits(args), outcome("torch", operator, *args)
    name, found = operator.name().removeprefix("structops::"), outcome("native", operator, *args)
    backward = name.endswith("_vjp")
    # A backward kernel need not look at values that it does not use.
    assert found == expected or (backward and isinstance(found, list) and expected in REFUSALS)
    if name in row.kernels:
        try:
            find_kernel(row.family, name, "cpu")(*args)
        except RuntimeError:
            pass  # a binding may leave any call to the derivation
        else:  # plain calls reach the binding first, so it must refuse what the derivation refuses
            assert backward or isinstance(expected, list)
    assert all(map(torch.equal, bits(args), before))
