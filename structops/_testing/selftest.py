"""The few samples on which a family's kernels are tried before their first use on a GPU.

The bounds are looser than those of `structops check`, which a program's own settings could break:
a binding may call torch's products, in TF32. float64 runs the same code, and is held tightly.
"""

import torch

from structops._testing.check import differentiate, in_double, on_device, relative_error
from structops._testing.rows import Row, Source
from structops._testing.table import rows_of
from structops.runtime.backends import backend

_SAMPLES = [  # dtype, batch, largest size, and the error allowed
    (torch.float64, (37,), 32, 1e-9),
    (torch.float32, (5,), 256, 1e-2),
    (torch.bfloat16, (3,), 16, 5e-2),
    (torch.complex64, (3,), 64, 1e-2),
]


def _error(row: Row, source: Source, device: torch.device) -> float:
    args = row.sample(source)
    with backend("native"):
        found, grads = differentiate(row.function, on_device(args, str(device)))
    with backend("torch"):
        exact, _ = differentiate(row.function, in_double(args), in_double(on_device(grads, "cpu")))
    return max(map(relative_error, on_device(found, "cpu"), exact))


def first_mismatch(family: str, device: torch.device) -> str:
    """Where the kernels first differ from the float64 derivation on the CPU, or nothing."""
    with torch.autograd.set_multithreading_enabled(False):
        for seed, row in enumerate(row for row in rows_of(family) if not row.plain):
            for dtype, batch, largest, allowed in _SAMPLES:
                if dtype in row.dtypes:
                    error = _error(row, Source(dtype, batch, largest, seed), device)
                    if not error <= allowed:
                        return f"{row.title} in {dtype} is off by {error:.1e}"
    return ""
