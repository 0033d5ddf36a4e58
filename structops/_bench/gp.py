"""The Gaussian processes' benchmarks, against GPyTorch and scikit-learn.

Unless a case says otherwise, a model has a zero mean, an RBF kernel with an output scale of 0.4 and
a lengthscale of 0.012, and a noise of 0.01. The line has a grid of 1,024, and the terrain one of
128². GPyTorch's settings are its defaults, on both sides. It is imported only when a case runs.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from structops._bench.case import Case, Contenders
from structops._testing.gp import exact_gp
from structops._testing.rows import Source


def line(count: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Uniform points on the unit interval, and two sines with noise at them."""
    z, noise = Source(device=device).randn(2, count)
    x = torch.special.ndtr(z)
    return x[:, None], (25 * x).sin() * 0.7 + (110 * x).sin() * 0.5 + noise / 10


def terrain(count: int, device: str = "cpu") -> list[tuple[Tensor, Tensor]]:
    """Positions and heights: `count` of them, the same every time, and then all the others.

    matplotlib ships these 344 × 403 heights from the United States Geological Survey. Positions are
    scaled to the unit square, and heights are standardised.
    """
    from matplotlib import cbook

    heights = torch.tensor(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]).float()  # type: ignore[index]
    x = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in heights.shape))
    y = ((heights - heights.mean()) / heights.std()).flatten()
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return [(x[part].to(device), y[part].to(device)) for part in (order[:count], order[count:])]


def _kernel(wrap: Callable[[Any], Any] = lambda kernel: kernel, rough: bool = False) -> Any:
    from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

    base = MaternKernel(1.5) if rough else RBFKernel()
    base.lengthscale = 0.03 if rough else 0.012
    return ScaleKernel(wrap(base)).initialize(outputscale=0.4)


def _grid(x: Tensor) -> dict[str, Any]:
    return {"grid_size": 1024 if x.shape[1] == 1 else 128, "grid_bounds": [(0, 1)] * x.shape[1]}


def _interpolating(name: str, x: Tensor, y: Tensor, rough: bool = False) -> Any:
    import gpytorch

    from structops import gp

    kind = (gp if name == "structops" else gpytorch.kernels).GridInterpolationKernel
    return exact_gp(_kernel(partial(kind, **_grid(x)), rough), x, y)


def _training_step(data: Callable[[], tuple[Tensor, Tensor]], rough: bool = False) -> Contenders:
    from gpytorch.mlls import ExactMarginalLogLikelihood

    def step(model: Any) -> Tensor:
        loss = -ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
        loss.backward()
        return loss.detach()  # type: ignore[no-any-return]

    x, y = data()
    return {
        name: partial(step, _interpolating(name, x, y, rough)) for name in ("structops", "stock")
    }


def _posterior_mean(device: str) -> Contenders:
    """From the data to predictions at 10,000 other points. Each returns its RMS error."""
    from gpytorch.settings import skip_posterior_variances

    from structops.gp import GridGP

    (x, y), held_out = terrain(100_000, device)
    test, truth = (part[:10_000] for part in held_out)

    def ours() -> Any:
        return (
            GridGP(_kernel(), **_grid(x), mean="zero", noise=0.01, device=device)
            .fit(x, y, steps=0)
            .predict(test)
        )

    def stock() -> Any:
        with torch.no_grad(), skip_posterior_variances():
            return _interpolating("stock", x, y).eval()(test).mean

    def error(predict: Callable[[], Any]) -> Any:
        return (predict() - truth).square().mean().sqrt()

    return {"structops": partial(error, ours), "stock": partial(error, stock)}


def _fits(device: str) -> Contenders:
    from structops.gp import GridGP

    def fit(x: Tensor, y: Tensor) -> Any:
        model = GridGP(_kernel(), **_grid(x), mean="zero", device=device)
        return model.fit(x, y, progress=False).noise.detach()

    return {
        "structops": partial(fit, *line(10**6, device)),
        "10⁵ points": partial(fit, *line(10**5, device)),
    }


def _whole_job(count: int) -> Contenders:
    """Learns a Matérn 3/2 kernel, and maps 10,000 other points with deviations.

    `GridGP` has its defaults. scikit-learn is given `normalize_y`, a noise term and a start near
    the maximum.
    """
    from gpytorch.kernels import MaternKernel, ScaleKernel
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    from structops.gp import GridGP

    x, y, test, truth = (part.double().numpy() for pair in terrain(count) for part in pair)

    def error(model: Callable[[], Any]) -> Any:
        mean, _ = model().predict(test[:10_000], return_std=True)
        return torch.from_numpy(mean - truth[:10_000]).square().mean().sqrt()

    kernel = 1.0 * kernels.Matern(0.05, nu=1.5) + kernels.WhiteKernel(0.01)
    models = {
        "structops": lambda: GridGP(ScaleKernel(MaternKernel(1.5))).fit(x, y, progress=False),
        "scikit-learn": lambda: GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y),
    }
    return {name: partial(error, model) for name, model in models.items()}


def _cached(job: str, device: str) -> Contenders:
    """Samples or a fantasy, once the model's caches exist.

    A fantasy adds five points, and predicts 100 variances.
    """
    from gpytorch import settings

    (x, y), (more, targets) = line(5000, device), line(1000, device)

    @torch.no_grad()
    def work(model: Any) -> Any:
        with settings.fast_pred_var(), settings.fast_pred_samples(job == "samples"):
            posterior = model(more if job == "samples" else more[:1])
            if job == "samples":
                return posterior.rsample(torch.Size([16]))
            return model.get_fantasy_model(more[:5], targets[:5])(more[:100]).variance

    return {
        name: partial(work, _interpolating(name, x, y).eval()) for name in ("structops", "stock")
    }


def cases(device: str) -> list[Case]:
    """They are slow, and take few rounds."""
    if not find_spec("gpytorch"):
        return []
    case = partial(Case, device=device, rounds=2)
    steps: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {
        "line, 100,000 points": partial(line, 100_000, device),
        "terrain, 20,000 points": lambda: terrain(20_000, device)[0],
        "terrain, 20,000 points, Matérn": lambda: terrain(20_000, device)[0],
    }

    return [
        *(
            case(
                "GP, a training step",
                label,
                partial(_training_step, data, "Matérn" in label),
                headline=device == "cpu",
                memory_of="stock",
            )
            for label, data in steps.items()
        ),
        case(
            "GP, GridGP's posterior mean",
            "terrain, 100,000 points",
            partial(_posterior_mean, device),
            headline=device == "cpu",
            scored=True,
        ),
        case(
            "GP, GridGP.fit",
            "line, 10⁶ points",
            partial(_fits, device),
            headline=device == "cpu",
            input_bytes=8 * 10**6,
        ),
        *[
            case(
                "GP, a fit and a map",
                "terrain, 2,500 points, Matérn",
                partial(_whole_job, 2500),
                scored=True,
            )
        ]
        * (device == "cpu"),
        *(
            case(
                "GP, from the caches",
                f"line, 5,000 points, {job}",
                partial(_cached, job, device),
                headline=device == "cpu",
                rounds=5,
            )
            for job in ("samples", "fantasy")
        ),
    ]
