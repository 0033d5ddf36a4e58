"""The spectral family's rows: peers, samples, oracles and bad calls.

The peers, which come first, are what a user would write in plain torch. They have no guard of any
kind, autograd differentiates them, and they are right while eigenvalues are well apart. Most
oracles are those peers.

An approximate gradient is checked against its definition instead: the oracle adds to its result a
term that is zero, and linear in the matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import structops
from structops._testing.rows import REAL, Arguments, BadCall, ModuleRow, Row, Source, with_backward
from structops._testing.svd import SVD_ROWS
from structops.spectral.functions import PROJECTOR


def matrix_function(M: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    values, V = torch.linalg.eigh(M)
    result: Tensor = V * fn(values)[..., None, :] @ V.mT
    return result


def sqrtm(M: Tensor, eps: float = 0.0) -> Tensor:
    return matrix_function(M, lambda x: (x + eps).sqrt())


def inv_sqrtm(M: Tensor, eps: float = 0.0) -> Tensor:
    return matrix_function(M, lambda x: (x + eps).rsqrt())


def logm(M: Tensor, eps: float = 0.0) -> Tensor:
    return matrix_function(M, lambda x: (x + eps).log())


def powm(M: Tensor, p: float, eps: float = 0.0) -> Tensor:
    return matrix_function(M, lambda x: (x + eps) ** p)


def expm(M: Tensor) -> Tensor:
    return matrix_function(M, torch.exp)


def top_eigh(M: Tensor, k: int) -> tuple[Tensor, ...]:
    return tuple(result[..., -k:].flip(-1) for result in torch.linalg.eigh(M))


def eigenprojector(M: Tensor, k: int) -> Tensor:
    V: Tensor = torch.linalg.eigh(M)[1][..., -k:]
    return V @ V.mT


def power_iteration(M: Tensor, v: Tensor, num_iter: int = 19) -> Tensor:
    """For a column `v`."""
    for _ in range(num_iter):
        v = M @ v
        v = v / torch.linalg.vector_norm(v, dim=-2, keepdim=True)
    return v


def dominant(M: Tensor, v: Tensor) -> Tensor:
    """The top eigenvector of a symmetric matrix, on the side of the column `v`."""
    top: Tensor = torch.linalg.eigh(M)[1][..., -1:]
    return top * (top.mT @ v).sign()


def rotations(source: Source, batch: tuple[int, ...], n: int) -> Tensor:
    """Random orthogonal matrices, (*batch, n, n)."""
    Q: Tensor = torch.linalg.qr(source.randn(*batch, n, n))[0]
    return Q


def _cast(source: Source, tensor: Tensor) -> Tensor:
    return tensor.to(source.device, source.dtype)


def _symmetric(source: Source) -> Tensor:
    """A matrix with its eigenvalues about one apart, so that its eigenvectors are well defined.

    Repeated, graded and singular spectra are in `tests/spectral`, with judges that suit them.
    """
    n, draw = source.fitting(1, 33, 32, 16, 7, 2, 3, 11), Source(torch.float64, seed=source.seed)
    Q = rotations(draw, source.batch, n)
    if n == 2 and source.dtype.itemsize == 2:
        # Near 45°, rounding makes the diagonal equal. Then a vector's entries tie, and so its sign.
        Q = torch.linalg.qr(torch.eye(2) + draw.randn(*Q.shape, scale=0.1).tanh() / 3)[0]
    values = torch.arange(1, n + 1) + draw.randn(*source.batch, 1, n).tanh() / 5
    matrix = Q * values @ Q.mT
    return _cast(source, (matrix + matrix.mT) / 2 * source.scale)


def _saturating(x: Tensor, unit: float = 1.0) -> Tensor:
    return 4 * (x / (8 * unit)).tanh()


def _exponent(source: Source) -> Arguments:
    """Negative eigenvalues, so that no scale overflows."""
    matrix = _symmetric(source)
    return (matrix * (-2 / matrix.shape[-1]),)


def _with_rank(source: Source) -> Arguments:
    matrix = _symmetric(source)
    return matrix, source.pick([1, matrix.shape[-1], (matrix.shape[-1] + 1) // 2])


def _iteration(source: Source, known: bool = False) -> Arguments:
    """A matrix that is not symmetric; and its dominant unit eigenvector, or a start near that."""
    n, draw = source.fitting(1, 32, 64, 16, 2, 3, 11, 37), Source(torch.float64, seed=source.seed)
    v, g = draw.randn(*source.batch, n, 1), draw.randn(*source.batch, n, n, scale=0.2 / n**0.5)
    v = v / v.norm(dim=-2, keepdim=True)
    matrix = (g + (v - g @ v) @ v.mT) * source.scale
    vector = v if known else 2 * v + draw.randn(*v.shape, scale=0.3 / n**0.5)
    vector = vector if source.pick([True, False]) else vector[..., 0]
    return _cast(source, matrix), _cast(source, vector), source.pick([0, 1, 19, 3])


def _by_columns(oracle: Callable[[Tensor, Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda M, v, K: oracle(M, v.reshape(*M.shape[:-1], 1), K).reshape(v.shape)


def _power(M: Tensor, v: Tensor, K: int) -> Tensor:
    u: Tensor = torch.linalg.matrix_power(M, K) @ v
    if K and u.shape[-2] == 1:  # its gradient is zero, and not the rounding error of a quotient
        return u.sign()
    return u / u.norm(dim=-2, keepdim=True) if K else u


def _once(M: Tensor, start: Tensor, K: int) -> Tensor:
    fixed, v = M.detach(), start.detach()
    value, P = v.mT @ fixed @ v, torch.eye(M.shape[-1], device=M.device) - v @ v.mT
    total = torch.stack([(P @ fixed / value).matrix_power(k) for k in range(K + 1)]).sum(0)
    return v + total @ P @ (M - fixed) @ v / value + 0 * start


def _series(M: Tensor, start: Tensor, K: int) -> Tensor:
    return _once(M, _power(M, start, K), K)


def _converged(M: Tensor, start: Tensor) -> Tensor:
    v = start.detach().reshape(*M.shape[:-1], 1)
    for _ in range(8):  # the samples' second eigenvalue is well under 0.7 of the first
        v = _power(M, v, 16)
    return v.reshape(start.shape) + 0 * start


def _eigh(M: Tensor) -> tuple[Tensor, Tensor]:
    values, V = torch.linalg.eigh((M + M.mT) / 2)
    return values, V * torch.where(V.amax(-2, True) > -V.amin(-2, True), 1, -1)


def _eigh_series(M: Tensor) -> tuple[Tensor, Tensor]:
    values, V = _eigh(M.detach())
    X = V.mT @ ((M + M.mT) / 2 - (M + M.mT).detach() / 2) @ V
    low, high = values[..., :, None], values[..., None, :]
    F = torch.stack([(low / high) ** k / high for k in range(20)]).sum(0).triu(1)
    return values + X.diagonal(0, -2, -1), V + V @ ((F - F.mT) * X)


def _top_eigh(M: Tensor, k: int) -> tuple[Tensor, ...]:
    return tuple(result.flip(-1)[..., :k] for result in _eigh(M))


def _of_symmetric_part(peer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda M, *options: peer((M + M.mT) / 2, *options)


def _bad(*rest: Any, name: str = "", wrong: tuple[Any, ...] = ()) -> Callable[..., list[BadCall]]:
    """Bad matrices, followed by `rest`; and `wrong` values for the last of those."""

    def calls(source: Source) -> list[BadCall]:
        M = source.randn(5, 3, 3)
        M = M + M.mT
        others = [source.randn(*x) if isinstance(x, tuple) else x for x in rest]
        shapes = M[..., :2], M[0, 0], M[0, 0, 0], M[:, :0, :0]
        return [
            *(BadCall((bad, *others), ValueError, "matrix") for bad in shapes),
            BadCall(
                (M.to(torch.complex64 if name == "num_iter" else torch.int8), *others),
                TypeError,
                "matrix",
            ),
            *(BadCall((M, *others[:-1], bad), ValueError, name) for bad in wrong),
        ]

    return calls


def _bad_iteration(source: Source) -> list[BadCall]:
    shapes = (5, 4), (4, 3), (), (5, 3, 2), (4, 3, 1), (5, 1)
    return _bad((5, 3), 2, name="num_iter", wrong=(-1, 2**24 + 1))(source) + [
        BadCall((source.randn(5, 3, 3), source.randn(*shape), 2), ValueError, "vector")
        for shape in shapes
    ]


def _bad_start(source: Source) -> list[BadCall]:
    calls = _bad_iteration(source)
    return [call._replace(args=call.args[:2]) for call in calls if call.culprit != "num_iter"]


_NOT_IN_ONNX = {
    "eigh": "Refused, as it has no eigendecomposition.",
    "dominant": "Refused, as the number of steps depends on the data.",
}


def _row(
    name: str, kernels: tuple[str, ...], grad: str = "", variant: str = "", **fields: Any
) -> Row:
    function = getattr(structops, name)
    if refusal := _NOT_IN_ONNX.get(kernels[0]):
        fields["exceptions"] = fields.get("exceptions", {}) | {"ONNX": refusal}
    if kernels[0] == "eigh":
        fields["exceptions"]["Dtypes"] = "Complex Hermitian matrices work too, without a kernel."
    return Row(
        name,
        "spectral",
        partial(function, grad=grad) if grad else function,
        batch_dims=lambda *args: tuple(0 if isinstance(a, Tensor) else None for a in args),
        sample_dims=2,
        dtypes=REAL,
        autocast="float32",
        variant=f'grad="{grad}"' if grad else variant,
        kernels=kernels,
        structured=True,
        **fields,
    )


_APPROXIMATE = {"Gradients": "An approximation by design, checked against its definition."}
_DISTINCT = {"Gradients": "Second order is NaN at repeated eigenvalues."}
_power_row = partial(_row, sample=_iteration, bad_calls=_bad_iteration)
_unrolled_row = partial(
    _power_row, kernels=("power_iteration", "power_iteration_vjp"), oracle=_by_columns(_power)
)
_series_row = partial(
    _power_row,
    kernels=("power_series", "power_series_vjp"),
    approximate=True,
    exceptions=_APPROXIMATE,
)
_eigh_row = partial(
    _row,
    kernels=("eigh", "eigh_vjp"),
    sample=lambda source: (_symmetric(source),),
    bad_calls=_bad(),
    output_batch_dims=(0, 0),
    exceptions=_DISTINCT,
)
_map_row = partial(
    _row,
    kernels=("eigh", "spectral_map", "spectral_map_vjp"),
    sample=lambda source: (_symmetric(source), source.pick([0.0, 0.25]) * source.scale),
    bad_calls=_bad(0.0, name="eps", wrong=(-1e-3, torch.nan, torch.inf)),
)
_RANKED: dict[str, Any] = {"sample": _with_rank, "bad_calls": _bad(1, name="k", wrong=(0, -1, 4))}


def _cubes(forward: float, backward: float) -> Callable[[Tensor], tuple[float, float]]:
    return lambda matrix: with_backward(
        forward * matrix.numel() * matrix.shape[-1], backward / forward
    )


def _looped(M: Tensor, v: Tensor, num_iter: int) -> Tensor:
    return power_iteration(M, v.reshape(*M.shape[:-1], 1), num_iter).view(v.shape)


_MULTIPLY_ADDS: dict[str, Callable[..., tuple[float, float]]] = {
    "eigh": _cubes(4.5, 3),  # the QR algorithm's 9n³ operations; Jacobi's method takes more
    "spectral_map": lambda matrix, function, k: with_backward(
        matrix.numel() * (k if function == PROJECTOR else matrix.shape[-1]), 4
    ),
    "spectral_compose": _cubes(1, 4),
    "power_iteration": lambda matrix, num_iter: with_backward(matrix.numel() * num_iter),
    "dominant": _cubes(6, 8),  # about as many squarings
    "power_series": lambda matrix, num_iter, iterates: (
        iterates * matrix.numel() * num_iter,
        matrix.numel() * num_iter,
    ),
}
OPERATORS = [
    _map_row("inv_sqrtm", oracle=_of_symmetric_part(inv_sqrtm), peer=inv_sqrtm),
    _map_row("sqrtm", oracle=_of_symmetric_part(sqrtm), peer=sqrtm),
    _map_row("logm", oracle=_of_symmetric_part(logm), peer=logm),
    _map_row(
        "powm",
        sample=lambda source: (_symmetric(source), source.pick([-0.25, 1.5]), 0.25 * source.scale),
        bad_calls=_bad(1.0, name="p", wrong=(torch.nan, torch.inf)),
        oracle=_of_symmetric_part(powm),
        peer=powm,
    ),
    _map_row(
        "expm",
        sample=_exponent,
        bad_calls=_bad(),
        oracle=_of_symmetric_part(torch.linalg.matrix_exp),
        peer=expm,
    ),
    _map_row(
        "eigenprojector",
        oracle=_of_symmetric_part(eigenprojector),
        peer=eigenprojector,
        **_RANKED,
    ),
    _eigh_row("eigh", oracle=_eigh, peer=torch.linalg.eigh, multiply_adds=_MULTIPLY_ADDS),
    _eigh_row(
        "eigh", grad="series", oracle=_eigh_series, approximate=True, exceptions=_APPROXIMATE
    ),
    _eigh_row("top_eigh", oracle=_top_eigh, peer=top_eigh, **_RANKED),
    _eigh_row(
        "matrix_function",
        sample=lambda source: (_symmetric(source), partial(_saturating, unit=source.scale)),
        oracle=_of_symmetric_part(matrix_function),
        peer=matrix_function,
        bad_calls=_bad(_saturating, name="fn", wrong=(torch.sum,)),
        output_batch_dims=(0,),
        exceptions=_DISTINCT | {"Export": "It needs static shapes."},
    ),
    _unrolled_row("power_iteration", peer=_looped),
    _row(
        "power_iteration",
        ("dominant", "dominant_vjp"),
        variant="converged",
        sample=lambda source: _iteration(source)[:2],
        bad_calls=_bad_start,
        oracle=_converged,
    ),
    _unrolled_row("power_iteration_unstable"),
    _series_row("power_iteration", grad="series", oracle=_by_columns(_series)),
    _series_row(
        "power_iteration_once", sample=partial(_iteration, known=True), oracle=_by_columns(_once)
    ),
    *SVD_ROWS,
]
MODULES = [
    ModuleRow("ZCANorm", partial(structops.nn.ZCANorm, 6, 2), (6, 6), random=False),
    ModuleRow("PCADenoise", partial(structops.nn.PCADenoise, 6, 2), (6, 6), random=False),
]
