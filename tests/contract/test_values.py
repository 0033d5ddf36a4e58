"""Values, dtypes, shapes and non-finite numbers."""

import math

import pytest
import torch
from support import (
    assert_agree,
    each_row,
    each_row_in,
    each_row_on,
    kernels_run_by,
    of_tensors,
    positions,
    sample,
    substitute,
)

import structops
from structops._testing.check import (
    Yardstick,
    compare,
    differentiate,
    in_double,
    map_tensors,
    scales_for,
)
from structops._testing.rows import Source
from structops.runtime.rules import as_tuple


@each_row_in()
def test_both_paths_agree_with_the_dense_oracle(row, dtype, each_backend):
    for seed, scale in enumerate([1] * 5 + scales_for(dtype)):
        args = row.sample(Source(dtype, batch=(5,), largest=128, seed=seed, scale=scale))
        assert compare(row, args, dense=True).share <= 1, seed


@each_row_on("cpu")
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_sample_has_its_data_at_the_scale_asked_for(row, scale):
    plain, scaled = sample(row), sample(row, scale=scale)
    ratios = [float(scaled[i].norm() / plain[i].norm()) for i in positions(plain)]
    assert pytest.approx(scale, rel=0.01) in ratios


@each_row_in()
def test_the_kernel_runs_when_asked_and_only_then(row, dtype):
    args = sample(row, dtype, batch=(67,))  # `auto` may leave a short batch to torch
    expected = list(row.kernels)
    for name, kernels in [("native", expected), ("auto", expected), ("torch", [])]:
        with structops.backend(name):
            assert kernels_run_by(lambda: differentiate(row.function, args)) == kernels


@each_row
@pytest.mark.parametrize("batch", [(), (1,), (0,), (2, 0, 3), (2, 1, 3), (17,), (67,)], ids=str)
def test_batch_shapes(row, batch, each_backend):
    args = sample(row, batch=batch, largest=32)
    found, grads = differentiate(row.function, args)
    assert_agree(found, differentiate(row.oracle, args, grads)[0])


@each_row
@pytest.mark.full_on_emulator
def test_float32_gradients_stay_accurate_over_a_large_batch(row):
    args = sample(row, torch.float32, batch=(100_000,), largest=4)
    dims = [*row.output_batch_dims, *(row.batch_dims(*args)[i] for i in positions(args))]
    if None not in dims:
        pytest.skip("no gradient is summed over the batch")
    yardstick = Yardstick(row, args)
    found, _ = differentiate(row.function, args, yardstick.grads)
    for k, dim in enumerate(dims):
        assert dim is not None or yardstick.judge(k, found[k]).share <= 1, k


@each_row
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(row, dtype, each_backend):
    args = sample(row, torch.float32)
    target = dtype if row.autocast in ("product", "result") else torch.float32
    if row.autocast == "result":
        expected, grads = differentiate(
            lambda *args: map_tensors(lambda y: y.to(target), as_tuple(row.function(*args))), args
        )
    else:
        expected, grads = differentiate(row.function, map_tensors(lambda a: a.to(target), args))
    cast = torch.autocast(row.device, dtype=dtype)
    found, _ = cast(differentiate)(row.function, args, grads)
    with cast:
        assert as_tuple(row.function(*in_double(args)))[0].dtype == torch.float64
        function, (first, *rest) = of_tensors(row.function, args)
        mapped = torch.func.vmap(lambda first: function(first, *rest))(first[None])
        assert as_tuple(mapped)[0].dtype == target
    assert_agree(found, expected[: len(grads)] + [g.float() for g in expected[len(grads) :]], 0)


@each_row_in(torch.float32, torch.complex64, torch.bfloat16)
@pytest.mark.parametrize("value", [math.nan, math.inf], ids=str)
@pytest.mark.parametrize("largest", [2, 64])
def test_non_finite_values_flow_as_in_the_derivation(row, dtype, value, largest):
    if "Non-finite" in row.exceptions:
        pytest.skip(row.exceptions["Non-finite"])
    args = sample(row, dtype, batch=(5,), largest=largest)
    for i in positions(args):
        spoiled = args[i].clone()
        spoiled.view(-1)[-1] = value
        found, grads = differentiate(row.function, substitute(args, {i: spoiled}))
        with structops.backend("torch"):
            expected, _ = differentiate(row.function, substitute(args, {i: spoiled}), grads)
        for a, b in zip(found, expected, strict=True):
            assert a.isfinite().equal(b.isfinite())
            # Whether a complex infinity turns into NaN varies between torch's own operators.
            if not (
                dtype.is_complex or row.variant == "real pairs" or "Infinity" in row.exceptions
            ):
                assert a.isnan().equal(b.isnan()) and a.isposinf().equal(b.isposinf())


@each_row
@pytest.mark.parametrize("largest", [2, 64])
def test_a_nan_stays_within_its_sample(row, largest, each_backend):
    if "Non-finite" in row.exceptions:
        pytest.skip(row.exceptions["Non-finite"])
    args = sample(row, torch.float32, batch=(5,), largest=largest)
    spoiled = {
        i: args[i].index_fill(dim, torch.tensor(2, device=row.device), math.nan)
        for i, dim in enumerate(row.batch_dims(*args))
        if dim is not None and i in positions(args)
    }
    results = zip(
        as_tuple(row.function(*substitute(args, spoiled))),
        as_tuple(row.function(*args)),
        row.output_batch_dims,
        strict=True,
    )
    others = torch.tensor([0, 1, 3, 4], device=row.device)
    for k, (found, clean, dim) in enumerate(results):
        if not found.isnan().any():  # a reset can wipe it out
            assert not as_tuple(row.oracle(*substitute(args, spoiled)))[k].isnan().any()
        assert dim is None or found.index_select(dim, others).equal(clean.index_select(dim, others))
