"""The spectral family's benchmarks: many small matrices, one large one, and growth.

Matrices are covariances of 4n Gaussian samples, plus one strong direction for power iteration to
find. The peer is plain torch under autograd. For the series it is the loop too, started at the
eigenvector, which is how the series is defined. For the converged vector it is `torch.linalg.eigh`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._bench.svd import svd_cases
from structops._testing import spectral as peers
from structops._testing.rows import Arguments, Source


def _pair(
    name: str, M: Tensor, v: Tensor
) -> tuple[Callable[..., Any], Callable[..., Any], Arguments]:
    """Our function, its peer, and their arguments."""
    ours = getattr(structops, name.split()[0])
    ours = partial(ours, grad="series") if name.endswith("series") else ours
    if name == "power_iteration_once":
        top = torch.linalg.eigh(M)[1][..., -1:]
        return ours, peers.power_iteration, (M, top.contiguous())
    if name.endswith("converged"):
        return ours, peers.dominant, (M, v)
    if name.startswith("power"):
        return partial(ours, num_iter=19), peers.power_iteration, (M, v)
    if name.startswith("eigh"):
        return ours, torch.linalg.eigh, (M,)
    extra = {
        "top_eigh": (1,),
        "eigenprojector": (1,),
        "matrix_function": (torch.tanh,),
        "powm": (-0.25,),
    }
    return ours, getattr(peers, name), (M, *extra.get(name, ()))


def _contenders(
    name: str, mode: str, shape: tuple[int, ...], device: str, compiled: bool
) -> Contenders:
    source, n = Source(device=device), shape[-1]
    X, strong = source.randn(*shape[:-1], 4 * n), source.randn(*shape[:-1], 1)
    M = X @ X.mT / (4 * n) + 4 * strong @ strong.mT / n
    ours, peer, args = _pair(name, M, source.randn(*shape[:-1], 1))
    contenders = {"structops": work(mode, ours, *args), "torch": work(mode, peer, *args)}
    if compiled:
        torch.compiler.reset()
        contenders["compiled"] = work(mode, torch.compile(peer, dynamic=False), *args)
    return contenders


def _unusual(kind: str, shape: tuple[int, ...], device: str) -> Contenders:
    """Eigenvalues of matrices that are indefinite, or have half their channels in another unit."""
    n = shape[-1]
    X = Source(device=device).randn(*shape[:-1], 4 * n)
    X[:, ::2] *= 1e-4 if kind == "graded" else 1
    M = X @ X.mT if kind == "graded" else X[..., :n] + X[..., :n].mT
    return {"structops": lambda: structops.eigh(M)[0], "torch": lambda: torch.linalg.eigh(M)[0]}


def riemannian_mean(C: Tensor, steps: int) -> Tensor:
    """By pyriemann's steps, which shrink by a twentieth each."""
    mean = C.mean(0)
    for step in range(steps):
        root, inverse = structops.sqrtm(mean), structops.inv_sqrtm(mean)
        tangent = structops.logm(inverse @ C @ inverse).mean(0)
        mean = root @ structops.expm(0.95**step * tangent) @ root
    return mean


def _means(n: int) -> Contenders:
    """Five steps, on covariances of mixed sources whose strengths span two decades."""
    from pyriemann.geometry.mean import mean_riemann

    source = Source(torch.float64)
    X = source.randn(n, n) * torch.logspace(0, -2, n) @ source.randn(500, n, 4 * n)
    C = X @ X.mT / (4 * n)

    def theirs() -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Convergence not reached")
            return torch.from_numpy(mean_riemann(C.numpy(), tol=0, maxiter=5))

    return {"structops": partial(riemannian_mean, C, 5), "pyriemann": theirs}


_USUAL, _LARGE = (256, 16, 16), (512, 512)
_EIGH = (4096, 3, 3), (1024, 8, 8), _USUAL, (64, 32, 32), (64, 64, 64), (32, 128, 128), (1, 32, 32)
_GROWTH = _USUAL, (2560, 16, 16), (256, 32, 32)
_NAMES = (  # a function, and perhaps its variant
    "inv_sqrtm",
    "sqrtm",
    "logm",
    "powm",
    "expm",
    "eigenprojector",
    "eigh",
    "eigh series",
    "top_eigh",
    "matrix_function",
    "power_iteration",
    "power_iteration converged",
    "power_iteration series",
    "power_iteration_once",
)


def _cases(name: str, device: str) -> Iterator[Case]:
    def case(table: str, label: str, mode: str, shape: tuple[int, ...], headline: bool) -> Case:
        compiled = table.startswith("power_iteration")
        return Case(
            table,
            label,
            partial(_contenders, name, mode, shape, device, compiled),
            agree=("torch", "compiled"),
            headline=headline and device == "cpu",
            input_bytes=4 * math.prod(shape) * ("growth" in table),
            device=device,
        )

    if name == "eigh":
        for shape in _EIGH:
            yield case(f"eigh, {FORWARD}", str(shape), FORWARD, shape, shape[0] > 1)
        for kind, shape in product(("indefinite", "graded"), _EIGH[4:6]):
            contenders = partial(_unusual, kind, shape, device)
            yield Case(
                f"eigh, {FORWARD}", f"{shape}, {kind}", contenders, ("torch",), device=device
            )
    if name == "power_iteration":
        for shape in (_USUAL, (4096, 3, 3), (16, 128, 128)):
            yield case(f"{name}, {TRAINING}", str(shape), TRAINING, shape, shape == _USUAL)
    else:
        yield case(f"Spectral, {_USUAL}, {TRAINING}", name, TRAINING, _USUAL, name == "inv_sqrtm")
    for mode in (FORWARD, TRAINING):
        yield case(f"Spectral, one 512×512 matrix, {mode}", name, mode, _LARGE, True)
    if name in ("eigh", "inv_sqrtm", "power_iteration"):
        for shape in _GROWTH:
            yield case("Spectral, growth and memory", f"{name} {shape}", TRAINING, shape, False)


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    found = [case for name in _NAMES for case in _cases(name, device)] + svd_cases(device)
    if device == "cpu" and find_spec("pyriemann"):
        mean = partial(Case, "Riemannian mean of 500 covariances", agree=("pyriemann",), rounds=5)
        found += [mean(f"{n} channels", partial(_means, n)) for n in (22, 64)]
    return found
