"""More than 2^31 elements, in bfloat16. Needs about 18 GB of memory."""

import pytest
import torch
from support import HARDWARE, assert_agree, each_row_on, positions, substitute

from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops._testing.table import OPERATORS
from structops.runtime.rules import as_tuple

PERIOD = 7  # a wrapped offset lands on a different sample


@pytest.mark.huge
@each_row_on(*HARDWARE, rows=[row for row in OPERATORS if row.huge])
def test_offsets_past_2_to_the_31(row):
    small = row.huge(Source(torch.bfloat16, batch=(1, PERIOD)))
    expected, small_grads = differentiate(row.function, small)
    dims = row.batch_dims(*small)
    largest = max(
        x.numel() for x in [*expected, *small] if isinstance(x, torch.Tensor) and PERIOD in x.shape
    )
    copies = 2**31 // largest + 1000

    def repeated(x, dim):
        return x.expand(*x.shape[:dim], copies, *x.shape[dim + 1 :])

    batched = [i for i in positions(small) if dims[i] is not None]
    args = substitute(small, {i: repeated(small[i], dims[i]).contiguous() for i in batched})
    if not row.has_backward:
        found, result_dims = as_tuple(row.function(*args)), row.output_batch_dims
    else:
        grads = list(map(repeated, small_grads, row.output_batch_dims))
        found = differentiate(row.function, args, grads)[0]
        result_dims = [*row.output_batch_dims, *(dims[i] for i in positions(small))]
    for big, truth, dim in zip(found, expected, result_dims, strict=False):
        if dim is None:
            assert_agree(big.float() / copies, truth.float(), 2**-7)
        else:
            for index in (0, copies // 2, copies - 1):
                assert_agree(big.narrow(dim, index, 1), truth, 2**-7)
