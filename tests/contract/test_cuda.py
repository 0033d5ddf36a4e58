"""What an operator promises on a GPU: streams, graphs, devices and determinism."""

import pytest
import torch
from emulation import library
from support import (
    assert_agree,
    deterministic,
    each_row_in,
    each_row_on,
    environment,
    needs_gpu,
    of_tensors,
    positions,
    python,
    sample,
)

from structops._testing.check import compare, differentiate, map_tensors, on_device
from structops.runtime.rules import as_tuple

each_row = each_row_on("cuda")


def many_blocks(row, dtype=torch.float64, **options):
    return sample(row, dtype, batch=(37,), largest=1024, **options)


@each_row_in(torch.float32, torch.complex128, on=["emulated", "cuda"])
@pytest.mark.parametrize(("batch", "largest"), [(21, 1024), (1501, 2)])
@pytest.mark.full_on_emulator
def test_deterministic_mode_repeats_its_bits(row, dtype, batch, largest):
    args = sample(row, dtype, batch=(batch,), largest=largest)
    with deterministic():
        assert compare(row, args).share <= 1
        expected, grads = differentiate(row.function, args)
        if row.device == "cpu":  # the emulator has no chance in it, but it can change the order
            library(row.family)[1].reversed = True
        for _ in range(1 if row.device == "cpu" else 10):
            assert_agree(differentiate(row.function, args, grads)[0], expected, 0)


@each_row
def test_it_runs_on_the_current_stream(row):
    args = many_blocks(row)
    expected, grads = differentiate(row.function, args)
    late, side = map_tensors(torch.zeros_like, args), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would find zeros
        for i in positions(args):
            late[i].copy_(args[i])
        found, _ = differentiate(row.function, late, grads)
    torch.cuda.synchronize()
    assert_agree(found, expected)


@each_row
@pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "deterministic"])
def test_a_training_step_is_captured_in_a_cuda_graph(row, ordered):
    """A capture also fails if anything waits for the device."""
    args, others = many_blocks(row), many_blocks(row, seed=1)
    expected, grads = differentiate(row.function, others)
    graph = torch.cuda.CUDAGraph()
    with deterministic(ordered):
        differentiate(row.function, args, grads)
        with torch.cuda.graph(graph):
            found, _ = differentiate(row.function, args, grads)
    for i in positions(args, integers=True):
        args[i].copy_(others[i])
    for _ in range(2):  # sums must start from zero each time
        graph.replay()
        assert_agree(found, expected)


@each_row
@pytest.mark.full
def test_the_compilers_cuda_graphs(row):
    torch.compiler.reset()
    function, tensors = of_tensors(row.function, many_blocks(row))
    expected, grads = differentiate(function, tensors)
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warm-up, recording, and replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_agree(differentiate(compiled, tensors, grads)[0], expected)


@each_row
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(row):
    args = many_blocks(row)
    expected, _ = differentiate(row.function, args)
    moved = on_device(args, "cuda:1")
    found, _ = differentiate(row.function, moved)
    assert torch.cuda.current_device() == 0 and {y.device.index for y in found} == {1}
    assert_agree([y.to("cuda:0") for y in found], expected)
    if sum(isinstance(arg, (torch.Tensor, list)) for arg in args) > 1:
        with pytest.raises(ValueError, match="must be on the device of"):
            row.function(moved[0], *args[1:])


@each_row
def test_running_out_of_memory_raises_torchs_error_and_does_no_harm(row):
    args = sample(row, batch=(1,))
    giants = [
        x if dim is None else x.expand(*x.shape[:dim], 2**40, *x.shape[dim + 1 :])
        for x, dim in zip(args, row.batch_dims(*args), strict=True)
    ]
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        row.function(*giants)
    assert_agree(as_tuple(row.function(*args)), as_tuple(row.oracle(*args)))


@needs_gpu
def test_without_nvcc_the_derivation_runs_on_the_gpu_with_one_warning(tmp_path):
    env = environment("cuda", CUDA_HOME=tmp_path, STRUCTOPS_PREBUILT_DIR=tmp_path)
    result = python("-W", "always::RuntimeWarning", "-m", "structops", "check", env=env)
    assert result.stderr.count("nvcc was not found") == 1
    assert "derivation" in result.stdout and "All operators agree" in result.stdout
