"""The benchmarks of the SVD and of what is built on it, which are among the spectral family's.

Matrices and clouds are Gaussian. `torch` is `torch.linalg.svd` under autograd. roma is left out
unless it is installed.
"""

from functools import partial
from importlib.util import find_spec

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing import svd as peers
from structops._testing.rows import Source

_TINY = (100000, 3, 3)
_SHAPES = _TINY, (4096, 9, 9), (256, 32, 32), (64, 64, 64), (32, 128, 128), (1, 32, 32)


def _decompositions(shape: tuple[int, ...], device: str) -> Contenders:
    A = Source(device=device).randn(*shape)
    return {"structops": lambda: structops.svd(A).S, "torch": lambda: peers.thin_svd(A).S}


def _rotations(name: str, shape: tuple[int, ...], device: str) -> Contenders:
    source = Source(device=device)
    args = [source.randn(*shape) for _ in range(1 + (name == "kabsch"))]
    functions = {"structops": getattr(structops, name), "torch": getattr(peers, name)}
    if name != "polar" and find_spec("roma"):
        import roma

        kabsch = name == "kabsch"
        functions["roma"] = roma.rigid_points_registration if kabsch else roma.special_procrustes
    return {
        key: work(TRAINING, function, *args, like=functions["structops"])
        for key, function in functions.items()
    }


def svd_cases(device: str) -> list[Case]:
    """The cases on this kind of device."""
    case = partial(Case, agree=("torch", "roma"), device=device)
    found = [
        case(
            f"svd, {FORWARD}",
            str(shape),
            partial(_decompositions, shape, device),
            headline=shape in _SHAPES[:3] and device == "cpu",
        )
        for shape in _SHAPES
    ]
    rotations = [("nearest_rotation", _TINY), ("polar", _TINY)]
    rotations += [("kabsch", (20000, 10, 3)), ("kabsch", (64, 4096, 3))]
    return found + [
        case(
            f"Rotations, {TRAINING}",
            f"{name} {shape}",
            partial(_rotations, name, shape, device),
            headline=name == "nearest_rotation" and device == "cpu",
            rounds=5,
        )
        for name, shape in rotations
    ]
