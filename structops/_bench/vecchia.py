"""The Vecchia family's benchmarks: the operator, and whole jobs beside GPBoost.

The kernel is a Matérn 3/2, in float64. Without GPBoost, its cases are left out.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy
import torch
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._bench.gp import terrain
from structops._testing.rows import Source
from structops.vecchia.conditional import conditional


def _conditionals(mode: str, device: str, count: int, d: int, m: int) -> Contenders:
    from structops.gp import vecchia_neighbors

    source = Source(torch.float64, device=device)
    x, y = torch.special.ndtr(source.randn(count, d)), source.randn(count, 1)
    neighbors, scales = vecchia_neighbors(x, m), x.new_tensor([0.1] * d + [1, 0.01])

    def call(function: Callable[..., Any], kernel: Any, *args: Tensor) -> Any:
        x, y, j, scales = args
        return function(x, x, y, j, *scales.tensor_split([d, d + 1]), kernel)

    calls = {
        "structops": partial(call, structops.vecchia_conditional, "matern32"),
        "derivation": partial(call, conditional, 1),
    }
    return {name: work(mode, each, x, y, neighbors, scales) for name, each in calls.items()}


def _ours(x: Any, y: Any) -> Callable[[Any], Any]:
    from structops.gp import VecchiaGP

    model = VecchiaGP().fit(x, y, progress=False)
    return lambda new: model.predict(new, return_std=True)[0]


def _gpboost(x: Any, y: Any) -> Callable[[Any], Any]:
    from gpboost import GPModel

    settings = {"cov_function": "matern", "cov_fct_shape": 1.5, "gp_approx": "vecchia"}
    threads = torch.get_num_threads()
    model = GPModel(gp_coords=x, num_neighbors=20, num_parallel_threads=threads, **settings)
    model.fit(y=y, X=numpy.ones((len(y), 1)))
    ones = numpy.ones((10_000, 1))
    return lambda new: model.predict(gp_coords_pred=new, X_pred=ones, predict_var=True)["mu"]


def _whole_job(count: int) -> Contenders:
    """Fits, and maps 10,000 other points with deviations. Each returns its RMS error."""
    x, y, test, truth = (part.double().numpy() for pair in terrain(count) for part in pair)

    def error(fit: Callable[..., Any]) -> Tensor:
        return torch.from_numpy(fit(x, y)(test[:10_000]) - truth[:10_000]).square().mean().sqrt()

    return {"structops": partial(error, _ours), "GPBoost": partial(error, _gpboost)}


def _growth() -> Contenders:
    def job(count: int) -> Tensor:
        random = numpy.random.default_rng(0)
        x, new = random.random((2, count, 2))
        y = sum(numpy.sin(4**k * (x @ [2 + k % 2, 3 - k])) / 3**k for k in range(5))
        return torch.from_numpy(_ours(x, y + random.normal(0, 0.01, count))(new))

    return {"structops": partial(job, 10**6), "10⁵ points": partial(job, 10**5)}


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    found = [
        Case(
            f"vecchia_conditional, {mode}",
            f"({count}, {d}, {m})",
            partial(_conditionals, mode, device, count, d, m),
            ("derivation",),
            input_bytes=8 * count * (d + 1 + m),
            device=device,
            rounds=5,
        )
        for mode in (FORWARD, TRAINING)
        for count, d, m in [(10_000, 2, 20), (10_000, 10, 20), (2000, 2, 60)]
    ]
    if device == "cpu":
        case = partial(Case, "VecchiaGP, a fit and a map", rounds=2)
        if find_spec("gpboost"):
            job = partial(_whole_job, 30_000)
            found.append(case("terrain, 30,000 points", job, headline=True, scored=True))
        found.append(case("waves, 10⁶ points", _growth, input_bytes=40 * 10**6))
    return found
