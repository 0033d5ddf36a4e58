"""The butterfly family's benchmarks.

`dense` multiplies by the same matrix, written out. The FFT does other arithmetic on the same
wiring, and shows what a mature library makes of it. `clone` is the cost of reading the input and
writing an output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.benchmark import Timer

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing.butterfly import rotation_by_products, two_products
from structops._testing.rows import Source
from structops.butterfly.factor import factor
from structops.butterfly.hadamard import walsh_hadamard
from structops.butterfly.intermediates import all_levels, all_levels_backward
from structops.butterfly.multiply import multiply
from structops.butterfly.tied import multiply_tied


def _untied(
    device: str, batch: int, n: int, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    source = Source(dtype, device=device)
    return source.randn(1, 1, n.bit_length() - 1, n // 2, 2, 2, scale=0.5**0.5), source.randn(
        batch, 1, n
    )


def _tied(
    device: str, batch: int, n: int, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    source = Source(dtype, device=device)
    return source.randn(1, n - 1, 2, 2, scale=0.5**0.5), source.randn(batch, n)


def _peers(mode: str, device: str, batch: int, n: int) -> Contenders:
    twiddle, x = _untied(device, batch, n)
    matrix = structops.butterfly_multiply(twiddle, torch.eye(n, device=device)[:, None])[
        :, 0
    ].T.contiguous()
    contenders = {
        "structops": work(mode, structops.butterfly_multiply, twiddle, x),
        "dense": work(mode, lambda weight, x: linear(x, weight), matrix, x),
        "derivation": work(mode, multiply, twiddle, x, True, None),
    }
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    contenders["compiled"] = work(
        mode, torch.compile(multiply, dynamic=False), twiddle, x, True, None
    )
    if mode == FORWARD:
        contenders |= {"FFT": partial(torch.fft.fft, x.to(torch.complex64)), "clone": x.clone}
    return contenders


_SHAPES = {
    "cpu": [(256, 1024), (2048, 512), (16, 4096), (256, 4096), (1, 4096)],
    "cuda": [(8192, 4096), (32768, 1024), (65536, 128), (256, 1024), (16, 4096)],
}


def _peer_case(mode: str, device: str, batch: int, n: int) -> Case:
    return Case(
        f"butterfly_multiply, {mode}",
        f"({batch}, {n})",
        partial(_peers, mode, device, batch, n),
        ("dense", "derivation", "compiled"),
        headline=device == "cpu" or (mode, batch, n) == (FORWARD, 8192, 4096),
        device=device,
    )


def _variants(mode: str, device: str, batch: int, n: int) -> Contenders:
    """Other dtypes, and tied twiddles. A complex product is four real ones."""
    untied = partial(work, mode, structops.butterfly_multiply)
    tied = partial(work, mode, structops.butterfly_multiply_tied)
    dtypes = {"complex64": torch.complex64, "float64": torch.float64, "bfloat16": torch.bfloat16}
    return {
        "structops": untied(*_untied(device, batch, n)),
        **{name: untied(*_untied(device, batch, n, dtype)) for name, dtype in dtypes.items()},
        "tied": tied(*_tied(device, batch, n)),
        "tied complex64": tied(*_tied(device, batch, n, torch.complex64)),
    }


def _tiny(device: str) -> Contenders:
    twiddle, x = _untied(device, 1, 8)
    return {
        "structops": partial(structops.butterfly_multiply, twiddle, x),
        "dense": partial(linear, x, x.new_ones(8, 8)),
        "clone": x.clone,
    }


def _diagonals(device: str, batch: int, n: int) -> tuple[Tensor, Tensor]:
    source = Source(device=device)
    return source.randn(2, 2, n // 2), source.randn(batch, 2, n // 2)


def _trained(
    function: Any, derivation: Any, make: Any, options: tuple[Any, ...], *size: Any
) -> Contenders:
    data = make(*size)
    return {
        "structops": work(TRAINING, function, *data),
        "derivation": work(TRAINING, derivation, *data, *options),
    }


def _from_levels(device: str, batch: int, n: int) -> Contenders:
    twiddle, x = _tied(device, batch, n)
    grad, saved = x[:, None], Source(device=device).randn(n.bit_length(), batch, 1, n)
    return {
        "structops": partial(
            structops.butterfly_multiply_intermediate_backward, grad, twiddle, saved
        ),
        "derivation": partial(
            all_levels_backward, grad, twiddle, None, True, saved, needs=(True, True)
        ),
    }


def _growth(
    device: str,
    name: str,
    contenders: Callable[[str, int, int], Contenders],
    weights: Callable[[int], int],
    sizes: Any = (),
) -> list[Case]:
    """An operator at a usual size, at ten times the batch and at sixteen times n."""
    rows = 256 if device == "cpu" else 2048
    return [
        Case(
            "Growth, forward + backward",
            f"{name} ({batch}, {n})",
            partial(contenders, device, batch, n),
            agree=("derivation",),
            input_bytes=4 * (batch * n + weights(n)),
            device=device,
        )
        for batch, n in [(rows, 1024), (10 * rows, 1024), (rows, 16384), *sizes]
    ]


def _multiply_cases(device: str) -> list[Case]:
    calls = [(mode, device, *shape) for mode in (FORWARD, TRAINING) for shape in _SHAPES[device]]
    return [
        *(_peer_case(*call) for call in calls),
        *(
            Case(
                f"Beside float32 untied, {mode}",
                f"({batch}, {n})",
                partial(_variants, mode, device, batch, n),
                device=device,
            )
            for mode, _, batch, n in calls
        ),
        Case("A tiny call, forward", "(1, 8)", partial(_tiny, device), device=device),
    ]


def _growth_cases(device: str) -> list[Case]:
    untied = partial(_trained, structops.butterfly_multiply, multiply, _untied, (True, None))
    tied = partial(_trained, structops.butterfly_multiply_tied, multiply_tied, _tied, (True,))
    levels = partial(
        _trained, structops.butterfly_multiply_intermediate, all_levels, _tied, (True,)
    )
    one_factor = partial(_trained, structops.butterfly_factor_mult, factor, _diagonals, ())
    long_rows = [(16, 4096), (1, 2**20)]
    return [
        *_growth(device, "untied", untied, lambda n: 2 * n * (n.bit_length() - 1), long_rows),
        *_growth(device, "tied", tied, lambda n: 4 * n),
        *_growth(device, "intermediate", levels, lambda n: 4 * n),
        *_growth(device, "intermediate_backward", _from_levels, lambda n: 4 * n),
        *_growth(device, "factor", one_factor, lambda n: 2 * n),
    ]


def _hadamard(mode: str, device: str, batch: int, n: int, dtype: torch.dtype) -> Contenders:
    x = Source(dtype, device=device).randn(batch, n)
    return {
        "structops": work(mode, structops.hadamard_transform, x),
        "two products": work(mode, two_products, x),
        "derivation": work(mode, walsh_hadamard, x, 1.0),
        "clone": x.clone,
    }


def _hadamard_cases(device: str, rows: int) -> list[Case]:
    sizes = [(rows, 4096), (10 * rows, 4096), (32 * rows, 128), (rows // 16, 65536)]
    calls = [(FORWARD, *size, torch.float32) for size in sizes]
    calls += [(FORWARD, rows, 4096, torch.bfloat16), (TRAINING, rows, 4096, torch.float32)]
    return [
        Case(
            f"hadamard_transform, {mode}",
            f"({batch}, {n})" + ", bfloat16" * (dtype == torch.bfloat16),
            partial(_hadamard, mode, device, batch, n, dtype),
            ("two products", "derivation") if dtype == torch.float32 else (),
            headline=i == 0,
            input_bytes=batch * n * dtype.itemsize * (mode == TRAINING),
            device=device,
        )
        for i, (mode, batch, n, dtype) in enumerate(calls)
    ]


def _rotation(device: str, batch: int, n: int, dtype: torch.dtype) -> Contenders:
    """The peer has the fastest of the shapes that a row can be viewed in."""
    x = Source(dtype, device=device).randn(batch, n)
    ours = structops.nn.HadamardRotation(n, device=device, dtype=dtype)
    widths = [2**k for k in range(4, 10) if n % 2**k == 0 and n // 2**k <= 512]
    forms = [partial(rotation_by_products, x, ours.signs, columns) for columns in widths]
    best = min(
        forms,
        key=lambda form: (
            Timer("form()", globals={"form": form}, num_threads=torch.get_num_threads())
            .timeit(3)
            .mean
        ),
    )
    return {"structops": partial(ours, x), "two products": best, "clone": x.clone}


def _rotation_cases(device: str, rows: int) -> list[Case]:
    return [
        Case(
            f"HadamardRotation, {FORWARD}",
            f"({rows}, {n})" + ", bfloat16" * (dtype == torch.bfloat16),
            partial(_rotation, device, rows, n, dtype),
            ("two products",) if dtype == torch.float32 else (),
            headline=(n, dtype) == (11008, torch.float32),
            device=device,
        )
        for dtype in (torch.float32, torch.bfloat16)
        for n in (1536, 11008, 14336)
    ]


def _by_bmm(blocks: Tensor, x: Tensor, d: int) -> Tensor:
    """Sorts the input into its blocks, multiplies, and sorts it back. The weights come sorted."""
    count, c, b = blocks.shape
    x = x.view(-1, count // d, c, d).permute(1, 3, 0, 2).reshape(count, -1, c)
    return torch.bmm(x, blocks).view(count // d, d, -1, b).permute(2, 0, 3, 1).flatten(1)


def _by_einsum(W: Tensor, x: Tensor) -> Tensor:
    a, _, c, d = W.shape
    return torch.einsum("ijkl,nikl->nijl", W, x.view(-1, a, c, d)).flatten(1)


def _kronecker_sparse(
    mode: str, device: str, batch: int, a: int, b: int, c: int, d: int
) -> Contenders:
    source = Source(device=device)
    W, x = source.randn(a, b, c, d, scale=c**-0.5), source.randn(batch, a * c * d)
    return {
        "structops": work(mode, structops.ks_multiply, W, x),
        "bmm": work(mode, _by_bmm, W.permute(0, 3, 2, 1).reshape(-1, c, b).contiguous(), x, d),
        "einsum": work(mode, _by_einsum, W, x),
    }


_PATTERNS = [
    (64, 4, 4, 2), (16, 4, 4, 16), (1, 4, 4, 64), (8, 4, 16, 3), (4, 16, 4, 12),
    (16, 8, 8, 4), (2, 8, 8, 48), (8, 8, 32, 2), (6, 12, 12, 5), (8, 16, 16, 4),
    (1, 16, 16, 64), (4, 16, 64, 6), (4, 64, 16, 8), (3, 24, 24, 7), (4, 32, 32, 2),
    (1, 32, 32, 32), (2, 48, 48, 3), (1, 48, 48, 16), (4, 64, 4, 4), (4, 4, 64, 4),
    (1, 64, 64, 2), (4, 64, 64, 4), (1, 64, 64, 64),
]  # fmt: skip


def _kronecker_sparse_cases(device: str, batch: int) -> list[Case]:
    case = partial(Case, agree=("bmm", "einsum"), device=device)
    return [
        *(
            case(
                f"ks_multiply, batch {batch}, {mode}",
                str(pattern),
                partial(_kronecker_sparse, mode, device, batch, *pattern),
                headline=(mode, device) == (FORWARD, "cpu"),
            )
            for mode, patterns in [(FORWARD, _PATTERNS), (TRAINING, _PATTERNS[1::4])]
            for pattern in patterns
        ),
        *(
            case(
                f"ks_multiply, growth of (8, 16, 16, 4), {TRAINING}",
                f"batch {rows}",
                partial(_kronecker_sparse, TRAINING, device, rows, 8, 16, 16, 4),
                input_bytes=4 * 512 * (rows + 16),
            )
            for rows in (batch // 64, batch, 10 * batch)
        ),
        *(  # `auto` passes over these
            case(
                f"ks_multiply, thin blocks, {TRAINING}",
                f"{pattern}, batch 8",
                partial(_kronecker_sparse, TRAINING, device, 8, *pattern),
            )
            for pattern in [(1, 16, 4096, 1), (4, 4, 128, 4)] * (device == "cuda")
        ),
    ]


def _layer_work(mode: str, layer: nn.Module, x: Tensor, grad: Tensor) -> Callable[[], Any]:
    if mode == FORWARD:
        return torch.no_grad()(partial(layer, x))
    leaves = [x.detach().requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(leaves[0]), leaves, grad)


def _monarch(mode: str, device: str, rows: int, inputs: int, outputs: int) -> Contenders:
    source = Source(device=device)
    x, grad = source.randn(rows, inputs), source.randn(rows, outputs)
    ours = structops.nn.Monarch(inputs, outputs, device=device)
    dense = nn.Linear(inputs, outputs, device=device)
    dense.load_state_dict({"weight": ours.to_dense(), "bias": ours.bias})
    layers = {"structops": ours, "nn.Linear": dense}
    return {name: _layer_work(mode, layer, x, grad) for name, layer in layers.items()}


def _factorisation(device: str, n: int) -> Contenders:
    matrix = structops.nn.Butterfly(n, n, init="ortho", device=device).to_dense().detach()
    matrix += Source(device=device).randn(n, n, scale=0.1 * n**-0.5)
    return {
        "structops": lambda: structops.nn.Butterfly.from_dense(matrix).twiddle,
        "SVD": partial(torch.linalg.svd, matrix),
    }


def _layer_cases(device: str, rows: int) -> list[Case]:
    return [
        *(
            Case(
                f"Monarch, {mode}",
                f"{batch} × {inputs} → {outputs}",
                partial(_monarch, mode, device, batch, inputs, outputs),
                agree=("nn.Linear",),
                headline=(device, batch, inputs) == ("cpu", rows, 768),
                device=device,
            )
            for mode in (FORWARD, TRAINING)
            for batch, inputs, outputs in [(rows, 768, 3072), (rows, 3072, 768), (8, 768, 3072)]
        ),
        *(
            Case(
                "Butterfly.from_dense",
                f"n = {n}",
                partial(_factorisation, device, n),
                headline=(device, n) == ("cpu", 4096),
                device=device,
                rounds=2,
            )
            for n in (1024, 4096)
        ),
    ]


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    hadamard_rows, rows = (256, 1024) if device == "cpu" else (8192, 16384)
    return [
        *_multiply_cases(device),
        *_growth_cases(device),
        *_hadamard_cases(device, hadamard_rows),
        *_rotation_cases(device, rows // 2),
        *_kronecker_sparse_cases(device, rows),
        *_layer_cases(device, rows),
    ]
