"""Strides, alignment and lazy conjugation, of arguments and of incoming gradients."""

import torch
from layouts import CHANGING, LAYOUTS
from support import assert_agree, each_row, each_row_in, positions, sample

from structops._testing.check import differentiate, map_tensors
from structops.runtime.rules import as_tuple


def materialised(x):
    return x.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)


@each_row_in(torch.float32, torch.complex128, torch.bfloat16)
def test_every_layout_gives_the_contiguous_result(row, dtype, each_backend):
    exact = each_backend == "native"  # torch's sums go in another order for other strides
    for name, layout in LAYOUTS.items():
        args = sample(row, dtype, batch=(2, 3), largest=32)
        args = args if row.structured and name in CHANGING else map_tensors(layout, args)
        grads = map_tensors(layout, differentiate(row.function, args)[1])
        before = map_tensors(materialised, args), map_tensors(materialised, grads)
        found, _ = differentiate(row.function, args, grads)
        expected, _ = differentiate(row.function, *before)
        assert_agree(found, expected, 8 * torch.finfo(dtype).eps)
        contiguous = all(y.is_contiguous() for y in found[: len(grads)])
        assert contiguous or "Layout" in row.exceptions, name
        assert not exact or all(map(torch.equal, found[: len(grads)], expected)), name
        assert all(args[i].equal(before[0][i]) for i in positions(args)), f"{name}: input changed"
        assert all(map(torch.equal, grads, before[1])), f"{name}: gradient changed"


@each_row
def test_results_share_no_memory_with_the_arguments(row, each_backend):
    args = map_tensors(torch.Tensor.requires_grad_, sample(row, largest=2))
    theirs = {args[i].untyped_storage().data_ptr() for i in positions(args)}
    for output in as_tuple(row.function(*args)):
        assert output.untyped_storage().data_ptr() not in theirs
        assert output.relu_().grad_fn is not None
