"""The butterfly family's rows: samples, oracles and bad calls.

The oracles share no code with the derivations. They write each factor out as a dense matrix, from
the definition of a pair's positions.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import structops
from structops import transforms
from structops._testing.rows import REAL, Arguments, BadCall, ModuleRow, Row, Source, with_backward
from structops.butterfly.hadamard import walsh_hadamard
from structops.butterfly.linear import butterfly_linear
from structops.butterfly.rotation import hartley_matrix, odd_part, rotate
from structops.runtime.arguments import check_integer, check_type
from structops.runtime.rules import as_tuple, from_tuple


def _dense_step(matrices: Tensor, s: int) -> Tensor:
    nstack, pairs = matrices.shape[:2]
    p = torch.arange(pairs, device=matrices.device)
    ends = (2 * (p - p % s) + p % s)[:, None] + s * torch.arange(2, device=p.device)
    dense = matrices.new_zeros(nstack, 2 * pairs, 2 * pairs)
    dense[:, ends[:, :, None], ends[:, None, :]] = matrices
    return dense


def _times(dense: Tensor, x: Tensor) -> Tensor:
    return torch.einsum("sij,...sj->...si", dense, x)


def _multiply_oracle(
    twiddle: Tensor, x: Tensor, increasing: bool, output_size: int | None
) -> Tensor:
    nstack, nblocks, log_n = twiddle.shape[:3]
    x = (x @ torch.eye(x.shape[-1], 2**log_n, dtype=x.dtype, device=x.device)).expand(
        *x.shape[:-2], nstack, 2**log_n
    )
    for block in range(nblocks):
        for k in range(log_n):
            x = _times(
                _dense_step(twiddle[:, block, k], 2 ** (k if increasing else log_n - 1 - k)), x
            )
        increasing = not increasing
    return x[..., :output_size]


def _tied_rows(twiddle: Tensor, increasing: bool) -> list[tuple[int, Tensor]]:
    n = twiddle.shape[1] + 1
    strides = sorted((2**k for k in range(n.bit_length() - 1)), reverse=not increasing)
    return [(s, s - 1 + torch.arange(n // 2, device=twiddle.device) % s) for s in strides]


def _levels_oracle(twiddle: Tensor, x: Tensor, increasing: bool) -> Tensor:
    values = [torch.stack([x] * len(twiddle), -2)]
    for s, rows in _tied_rows(twiddle, increasing):
        values.append(_times(_dense_step(twiddle[:, rows], s), values[-1]))
    return torch.stack(values)


def _levels_backward_oracle(
    h: Tensor, twiddle: Tensor, x: Tensor, increasing: bool
) -> tuple[Tensor, Tensor]:
    if h.dim() < x.dim():
        h = torch.cat([torch.zeros_like(x[1:]), h[None]])
    g, d_twiddle = h[-1], torch.zeros_like(twiddle)
    for k, (s, rows) in reversed(list(enumerate(_tied_rows(twiddle, increasing)))):
        outer = torch.einsum("...si,...sj->sij", g, x[k].conj())
        _, entries_of = torch.func.vjp(partial(_dense_step, s=s), twiddle[:, rows])[:2]
        d_twiddle = d_twiddle.index_add(1, rows, entries_of(outer)[0])
        g = _times(_dense_step(twiddle[:, rows], s).mH, g) + h[k]
    return d_twiddle, g.sum(-2)


def _factor_oracle(ABCD: Tensor, x: Tensor) -> Tensor:
    return torch.einsum("abij,...bj->...ai", torch.diag_embed(ABCD), x)


def _size(source: Source) -> int:
    return int(source.pick([2**k for k in range(1, source.largest.bit_length())]))


def _multiply_sample(source: Source) -> Arguments:
    n, nstack, nblocks = _size(source), source.pick([1, 2, 3]), source.pick([1, 2, 3])
    twiddle = source.randn(nstack, nblocks, n.bit_length() - 1, n // 2, 2, 2, scale=0.5**0.5)
    x = source.data(*source.batch, source.pick([1, nstack]), source.pick([n, n - 1, n // 2 + 1]))
    return twiddle, x, source.pick([True, False]), source.pick([None, n - 1, n // 2 + 1])


def _linear(
    twiddle: Tensor, input: Tensor, bias: Tensor | None, increasing_stride: bool, output_size: int
) -> Any:
    return butterfly_linear(twiddle, input, bias, increasing_stride, output_size)


def _linear_oracle(twiddle: Tensor, x: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    y = _multiply_oracle(twiddle, x[..., None, :], *options)[..., 0, :]
    return y if bias is None else y + bias


def _linear_sample(source: Source) -> Arguments:
    twiddle, x, increasing, size = _multiply_sample(source)
    size = size or 2 * twiddle.shape[3]
    # In half precision the layer rounds twice, and a sum that cancels has no bound of its own.
    bias = None if source.dtype.itemsize == 2 else source.pick([None, source.data(size)])
    return twiddle[:1].clone(), x[..., 0, :].contiguous(), bias, increasing, size


def _linear_bad(source: Source) -> list[BadCall]:
    good = source.randn(1, 1, 3, 4, 2, 2), source.randn(5, 8), source.randn(8), True, 8
    wrong = [(0, "twiddle", good[0][0]), (0, "twiddle", good[0].repeat(2, 1, 1, 1, 1, 1))]
    wrong += [(1, "input", good[1][0, 0]), (1, "input", source.randn(9)), (2, "bias", good[1])]
    calls = [BadCall((*good[:i], x, *good[i + 1 :]), ValueError, name) for i, name, x in wrong]
    return [*calls, BadCall((*good[:2], None, True, 9), ValueError, "output_size")]


def _tied_sample(source: Source) -> Arguments:
    n = _size(source)
    twiddle = source.randn(source.pick([1, 2, 3]), n - 1, 2, 2, scale=0.5**0.5)
    return twiddle, source.data(*source.batch, n), source.pick([True, False])


def _levels_backward_sample(source: Source) -> Arguments:
    twiddle, x, increasing = _tied_sample(source)
    shape = (x.shape[-1].bit_length(), *source.batch, len(twiddle), x.shape[-1])
    grad = source.randn(*(shape if source.pick([False, True]) else shape[1:]))
    return grad, twiddle, source.data(*shape), increasing


def _factor_sample(source: Source) -> Arguments:
    m = _size(source) - source.pick([0, 1])
    return source.randn(2, 2, m, scale=0.5**0.5), source.data(*source.batch, 2, m)


def _multiply_bad(source: Source) -> list[BadCall]:
    twiddle, x = source.randn(3, 1, 3, 4, 2, 2), source.randn(5, 3, 8)
    twiddles = [
        twiddle[0],
        twiddle[:0],
        twiddle[:, :0],
        twiddle[:, :, :2],
        twiddle[:, :, :, :3],
        twiddle[..., :1],
    ]
    return [
        *(BadCall((bad, x, True, None), ValueError, "twiddle") for bad in twiddles),
        *(
            BadCall((twiddle, bad, True, None), ValueError, "input")
            for bad in (x[0, 0], x[:, :2], source.randn(5, 3, 9))
        ),
        *(BadCall((twiddle, x, True, size), ValueError, "output_size") for size in (-1, 0, 9)),
    ]


def _tied_bad(source: Source) -> list[BadCall]:
    twiddle, x = source.randn(2, 7, 2, 2), source.randn(5, 8)
    twiddles = [twiddle[:0], twiddle[:, :0], twiddle[:, :6], twiddle[:, :, :1], twiddle[0, 0]]
    return [
        *(BadCall((bad, x, True), ValueError, "twiddle") for bad in twiddles),
        *(
            BadCall((twiddle, bad, True), ValueError, "input")
            for bad in (x[:, :7], x[0, 0], source.randn(16))
        ),
    ]


def _levels_backward_bad(source: Source) -> list[BadCall]:
    twiddle, x = source.randn(2, 7, 2, 2), source.randn(4, 5, 2, 8)
    return [
        BadCall((x[0], twiddle[:, :6], x, True), ValueError, "twiddle"),
        *(
            BadCall((x[0], twiddle, bad, True), ValueError, "intermediates")
            for bad in (x[:3], x[:, :, :1], x[..., :4], x[0, 0])
        ),
        *(
            BadCall((bad, twiddle, x, True), ValueError, "grad")
            for bad in (x[:3], x[0, :4], x[0, :, 0], x[0, :1])
        ),
    ]


def _factor_bad(source: Source) -> list[BadCall]:
    ABCD, x = source.randn(2, 2, 3), source.randn(5, 2, 3)
    return [
        *(BadCall((bad, x), ValueError, "ABCD") for bad in (ABCD[0, 0], ABCD[:1], ABCD[:, :1])),
        *(BadCall((ABCD, bad), ValueError, "input") for bad in (x[..., :1], x[:, :1], x[0, 0])),
    ]


def _tied_huge(source: Source) -> Arguments:
    return source.randn(1, 1023, 2, 2, scale=0.5**0.5), source.randn(*source.batch, 1024), True


def _hadamard_oracle(x: Tensor, scale: float) -> Tensor:
    """Entry (i, j) of the matrix is -1 to the number of bits that i and j share."""
    index = torch.arange(x.shape[-1], device=x.device)
    shared = (index[:, None] & index)[..., None] >> torch.arange(16, device=x.device) & 1
    return scale * x @ (1 - 2 * (shared.sum(-1) % 2)).to(x.dtype)


def _hadamard_sample(source: Source) -> Arguments:
    n = source.pick([2**k for k in range(source.largest.bit_length())])
    return source.data(*source.batch, n), source.pick([1.0, -0.5]) * n**-0.5


def _hadamard_bad(source: Source) -> list[BadCall]:
    x = source.randn(5, 8)
    return [BadCall((bad, 1.0), ValueError, "input") for bad in (x[:, :6], x[:, :0], x[0, 0])]


@cache
def _signs(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return walsh_hadamard(torch.eye(n, dtype=dtype, device=device), 1.0)


def two_products(x: Tensor, scale: float = 1.0) -> Tensor:
    """The fastest Hadamard transform without a kernel.

    H of size pq is the Kronecker product of those of sizes p and q. So a row, viewed as a p × q
    matrix, is multiplied by a small dense one on each side.
    """
    n, p = x.shape[-1], 2 ** (x.shape[-1].bit_length() // 2)
    left, right = (_signs(k, x.dtype, x.device) for k in (p, n // p))
    y: Tensor = scale * left @ (x.unflatten(-1, (p, -1)) @ right)
    return y.flatten(-2)


def _rotation(input: Tensor, negated: Tensor | None, block: int, inverse: bool) -> Tensor:
    """The suite would differentiate signs, so they come as booleans."""
    if negated is not None:
        check_type("negated", negated, Tensor)
    check_type("inverse", inverse, bool)
    signs = None if negated is None else torch.where(negated, -1.0, 1.0)
    return rotate(input, signs, check_integer("block", block), inverse)


def _rotation_oracle(x: Tensor, negated: Tensor | None, block: int, inverse: bool) -> Tensor:
    K = odd_part(block)
    j, lines = torch.arange(K, device=x.device).double(), torch.eye(block // K).to(x)
    hartley = (2 * math.pi * (j[:, None] * j % K) / K - math.pi / 4).cos().to(x) * (
        2 / block
    ) ** 0.5
    R = torch.block_diag(
        *[torch.kron(hartley, _hadamard_oracle(lines, 1.0))] * (x.shape[-1] // block)
    )
    R = R if negated is None else R.where(~negated, -R)
    result: Tensor = x @ (R if inverse else R.T)
    return result


def _rotation_sample(source: Source) -> Arguments:
    block = source.fitting(1, 1536, 576, 344, 7, 96, 64, 6)
    n = block * min(source.pick([1, 3]), source.largest // block)
    negated = source.pick([None, source.randn(n) < 0, source.randn(n) < 0])
    return source.data(*source.batch, n), negated, block, source.pick([False, True])


def _rotation_bad(source: Source) -> list[BadCall]:
    x = source.randn(5, 12)
    calls = [BadCall((bad, None, 6, False), ValueError, "input") for bad in (x[:, 1:], x[0, 0])]
    return [*calls, BadCall((x, None, 0, False), ValueError, "block")]


@cache
def _kronecker_factors(
    n: int, columns: int, dtype: torch.dtype, device: Any
) -> tuple[Tensor, Tensor]:
    K, right = odd_part(n), _signs(columns, dtype, device)
    left = torch.kron(
        hartley_matrix(K, right.float()), _signs(n // columns // K, torch.float32, device)
    )
    return (left * n**-0.5).to(dtype), right


def rotation_by_products(x: Tensor, signs: Tensor | None, columns: int) -> Tensor:
    """A Hadamard rotation as in `two_products`, of a row that is viewed with so many `columns`."""
    left, right = _kronecker_factors(x.shape[-1], columns, x.dtype, x.device)
    x = x if signs is None else x * signs
    return torch.matmul(left, x.unflatten(-1, (-1, columns)) @ right).flatten(-2)


def _ks_oracle(W: Tensor, x: Tensor) -> Tensor:
    outer, inner = (torch.eye(n, dtype=W.dtype, device=W.device) for n in W.shape[::3])
    return x @ torch.einsum("ijkl,ip,lq->pkqijl", W, outer, inner).flatten(3).flatten(0, 2)


def _ks_sample(source: Source) -> Arguments:
    a, d = source.size(1, 3, 2), source.size(1, 2, 4, 8, 16, 19, 6, 3)
    b, c = source.size(1, 4, 33, 16, 7), source.size(1, 4, 33, 16, 5)
    return source.randn(a, b, c, d, scale=c**-0.5), source.data(*source.batch, a * c * d)


def _ks_bad(source: Source) -> list[BadCall]:
    W, x = source.randn(2, 3, 4, 5), source.randn(7, 40)
    return [
        *(BadCall((bad, x), ValueError, "weight") for bad in (W[0], W[None], W[:, :0])),
        *(BadCall((W, bad), ValueError, "input") for bad in (x[:, :30], x[0, 0])),
    ]


def _pairs_row(row: Row) -> Row:
    """The row of the same operator on real pairs, made from its row on complex numbers."""

    def on_pairs(draw: Callable[[Source], Any], source: Source) -> Any:
        def pairs(value: Any) -> Any:
            return (
                torch.view_as_real(value).to(source.dtype).contiguous()
                if isinstance(value, Tensor)
                else value
            )

        drawn = draw(replace(source, dtype=torch.complex128))
        if isinstance(drawn, list):
            return [call._replace(args=tuple(map(pairs, call.args))) for call in drawn]
        return tuple(map(pairs, drawn))

    def oracle(*args: Any) -> Any:
        numbers = [torch.complex(*a.unbind(-1)) if isinstance(a, Tensor) else a for a in args]
        return from_tuple(
            [torch.stack([y.real, y.imag], -1) for y in as_tuple(row.oracle(*numbers))]
        )

    return replace(
        row,
        variant="real pairs",
        sample=partial(on_pairs, row.sample),
        bad_calls=partial(on_pairs, row.bad_calls),
        oracle=oracle,
        sample_dims=row.sample_dims + 1,
        rounded_twice=(),
        huge=None,
        dtypes=REAL,
        autocast=None,
        exceptions={
            **row.exceptions,
            "Dtypes": "Autocast leaves pairs alone, as they are complex numbers.",
        },
    )


def _row(function: Callable[..., Any], *rules: Any, **options: Any) -> Row:
    return Row(function.__name__, "butterfly", function, *rules, **options)


def _chain_work(twiddle: Tensor, input: Tensor) -> tuple[float, float]:
    if twiddle.dim() == 6:
        return with_backward(twiddle.numel() * input.shape[:-2].numel())
    return with_backward(2 * len(twiddle) * input.numel() * twiddle.shape[1].bit_length())


_UNTIED = _row(
    structops.butterfly_multiply,
    _multiply_sample,
    _multiply_oracle,
    _multiply_bad,
    batch_dims=lambda *_: (None, 0, None, None),
    sample_dims=2,
    multiply_adds={f"butterfly_multiply{k}": _chain_work for k in ("", "_tied", "_intermediate")},
    huge=lambda s: (
        s.randn(1, 1, 10, 512, 2, 2, scale=0.5**0.5),
        s.randn(*s.batch, 1, 1024),
        True,
        None,
    ),
)
_WITH_PAIRS = [
    _row(
        structops.butterfly_multiply_tied,
        _tied_sample,
        lambda *args: _levels_oracle(*args)[-1],
        _tied_bad,
        batch_dims=lambda *_: (None, 0, None),
        huge=_tied_huge,
    ),
    _row(
        structops.butterfly_multiply_intermediate,
        _tied_sample,
        _levels_oracle,
        _tied_bad,
        batch_dims=lambda *_: (None, 0, None),
        output_batch_dims=(1,),
        rounded_twice=(1,),
        exceptions={
            "Dtypes": "In half precision, the twiddles' gradient is computed from rounded levels."
        },
        huge=_tied_huge,
    ),
    _row(
        structops.butterfly_multiply_intermediate_backward,
        _levels_backward_sample,
        _levels_backward_oracle,
        _levels_backward_bad,
        batch_dims=lambda grad, _, saved, __: (int(grad.dim() == saved.dim()), None, 1, None),
        output_batch_dims=(None, 0),
        sample_dims=2,
        huge=lambda s: (
            s.randn(*s.batch, 1, 1024),
            _tied_huge(s)[0],
            s.randn(11, *s.batch, 1, 1024),
            True,
        ),
        kernels=("butterfly_multiply_intermediate_backward",),
        multiply_adds={
            "butterfly_multiply_intermediate_backward": lambda intermediates: with_backward(
                4 * intermediates[1:].numel()
            )
        },
        exceptions={"Gradients": "Its own gradient is of second order, and runs in pure torch."},
    ),
    _row(
        structops.butterfly_factor_mult,
        _factor_sample,
        _factor_oracle,
        _factor_bad,
        batch_dims=lambda *_: (None, 0),
        sample_dims=2,
        multiply_adds={"butterfly_factor_mult": lambda input: with_backward(2 * input.numel())},
        huge=lambda s: (s.randn(2, 2, 512), s.randn(*s.batch, 2, 512)),
    ),
]
OPERATORS = [
    _UNTIED,
    *_WITH_PAIRS,
    *map(_pairs_row, _WITH_PAIRS),
    _row(
        structops.hadamard_transform,
        _hadamard_sample,
        _hadamard_oracle,
        _hadamard_bad,
        batch_dims=lambda *_: (0, None),
        huge=lambda s: (s.randn(*s.batch, 1024), 1 / 32),
        multiply_adds={
            "hadamard_transform": lambda input: with_backward(
                input.numel() * (input.shape[-1].bit_length() - 1), 1
            )
        },
        peer=two_products,
    ),
    Row(
        "nn.Butterfly",
        "butterfly",
        _linear,
        _linear_sample,
        _linear_oracle,
        _linear_bad,
        batch_dims=lambda *_: (None, 0, None, None, None),
        kernels=("butterfly_linear", "butterfly_linear_vjp"),
        exceptions={"Dtypes": "In half precision, the bias is added to the rounded product."},
        multiply_adds={
            "butterfly_linear": lambda twiddle, input: _chain_work(twiddle, input[..., None, :])
        },
    ),
    Row(
        "nn.HadamardRotation",
        "butterfly",
        _rotation,
        _rotation_sample,
        _rotation_oracle,
        _rotation_bad,
        batch_dims=lambda *_: (0, None, None, None),
        dtypes=REAL,
        huge=lambda s: (s.randn(*s.batch, 1536), s.randn(1536) < 0, 1536, False),
        kernels=("hadamard_rotation", "hadamard_rotation_vjp"),
        exceptions={"Infinity": "An infinite input gives its block infinities or NaNs."},
        multiply_adds={
            "hadamard_rotation": lambda input, block: with_backward(
                input.numel() * ((block // odd_part(block)).bit_length() + odd_part(block) / 2), 1
            )
        },
    ),
    _row(
        structops.ks_multiply,
        _ks_sample,
        _ks_oracle,
        _ks_bad,
        batch_dims=lambda *_: (None, 0),
        dtypes=REAL,
        multiply_adds={
            "ks_multiply": lambda weight, input: with_backward(input.numel() * weight.shape[1])
        },
        exceptions={"Dtypes": "Complex ones work too, in torch's product."},
    ),
]
MODULES = [
    ModuleRow("Butterfly", partial(structops.nn.Butterfly, 6, 19, nblocks=2), (6,)),
    ModuleRow(
        "Butterfly (complex)",
        partial(structops.nn.Butterfly, 8, 5, complex=True, init="ortho"),
        (8,),
    ),
    ModuleRow("Block2x2DiagProduct", partial(structops.nn.Block2x2DiagProduct, 8), (8,)),
    ModuleRow(
        "Block2x2DiagProduct (complex)",
        partial(structops.nn.Block2x2DiagProduct, 8, complex=True),
        (8, 2),
    ),
    ModuleRow("Monarch", partial(structops.nn.Monarch, 10, 17, 3), (10,)),
    ModuleRow(
        "OrthogonalButterfly", partial(structops.nn.OrthogonalButterfly, 6, 2), (6,), random=False
    ),
    *(
        ModuleRow(f"Transform ({build.__name__})", partial(build, size), (size,), random=False)
        for build, size in [(transforms.fft, 8), (transforms.dst, 6), (transforms.hadamard, 8)]
    ),
]
