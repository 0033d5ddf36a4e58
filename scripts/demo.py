"""`make demo`: a result from each family on real data, checked, and timed against a peer."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gpytorch
import numpy as np
import torch
from matplotlib import cbook, image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from torch import Tensor, nn
from torch.nn import functional as F

import structops
from structops._bench.recurrent import plain_loop
from structops._bench.report import duration, times
from structops._bench.timing import race, seconds_of
from structops._testing.gp import exact_gp
from structops.gp import GridGP, VecchiaGP, vecchia_neighbors

PICTURE = Path("demo.png")
Work = Callable[[], Sequence[Tensor]]


class WrongResult(Exception):
    """A result is beyond its limit."""


def require(what: str, error: float, limit: float) -> None:
    if not error < limit:
        raise WrongResult(f"{what} is {error:.2g}, and should be under {limit:.2g}")


@torch.no_grad()
def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()


def with_gradient(function: Callable[[Tensor], Tensor], x: Tensor, *weights: Tensor) -> Work:
    """A forward and a backward. It gives the result and the gradient of `x`."""
    x = x.detach().requires_grad_()
    y = function(x)
    grad = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))

    def work() -> Sequence[Tensor]:
        y = function(x)
        return y, torch.autograd.grad(y, [x, *weights], grad)[0]

    return work


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor], limit: float) -> None:
    for found, expected in zip(ours, theirs, strict=True):
        require("the difference from the peer", relative_error(found, expected), limit)


def compete(job: str, ours: Work, peer: Work, name: str, limit: float = 1e-4) -> str:
    """Checks that both give the same numbers, times them, and prints the speed-up.

    They take turns, unless the peer needs over a second: then each is timed once.
    """
    found: list[Sequence[Tensor]] = []
    seconds = [seconds_of(lambda work=work: found.append(work())) for work in (ours, peer)]
    agree(*found, limit)
    if seconds[1] < 1:
        seconds = [timing["seconds"] for timing in race({"ours": ours, "peer": peer}, 7).values()]
    speed = f"{times(seconds[1] / seconds[0])} the speed of {name}"
    print(f"  {job}: {duration(seconds[0])}, {speed}.")
    return speed


def train(parameters: Any, loss: Callable[[], Tensor], rate: float, steps: int) -> None:
    optimiser = torch.optim.Adam(parameters, rate)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def photograph() -> Tensor:
    """matplotlib's sample portrait of Grace Hopper, (3, 600, 512), from 0 to 1."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return torch.tensor(image.imread(file)).permute(2, 0, 1).contiguous() / 255


def show(ax: Axes, *pictures: Tensor, **options: Any) -> None:
    ax.imshow(torch.cat(pictures, 1).detach(), **{"cmap": "gray"} | options)
    ax.set(xticks=[], yticks=[], anchor="N")


def butterfly(ax: Axes) -> str:
    rows, order = photograph().mean(0), structops.bit_reversal(512)
    layer = structops.nn.Butterfly(512, 512, bias=False, complex=True, init="fft_no_br")
    fft = partial(torch.fft.fft, norm="ortho")
    agree(with_gradient(lambda x: layer(x[:, order]), rows)(), with_gradient(fft, rows)(), 1e-5)

    x = rows[:, order].to(torch.complex64)
    blurred = fft(rows) * torch.exp(-((torch.fft.fftfreq(512) / 0.02) ** 2))
    before = relative_error(layer(x[500:]), blurred[500:])
    train(
        layer.parameters(),
        lambda: (layer(x[:500]) - blurred[:500]).abs().square().mean(),
        0.01,
        100,
    )
    after = relative_error(layer(x[500:]), blurred[500:])
    require("the error after training", after, before / 2)
    print("  A layer starts as the FFT, and learns to blur the rows of a photograph as well.")
    print(f"  Its error on held-out rows falls from {before:.1%} to {after:.1%}.")
    show(ax, rows, torch.fft.ifft(layer(x), norm="ortho").real, vmin=0, vmax=1)
    ax.set(xlabel="a photograph, and the learned blur")

    matrix = layer.to_dense().detach().contiguous().requires_grad_()
    ours = with_gradient(layer, x, layer.twiddle)
    dense = with_gradient(partial(F.linear, weight=matrix), x, matrix)
    return compete("Forward and backward", ours, dense, "a dense layer")


def piecewise(ax: Axes) -> str:
    x = photograph().flatten(1)[None]
    equalised = torch.searchsorted(x.sort().values, x) / x.shape[-1]
    layer = structops.nn.LearnedNonlin(3, num_pieces=128, spacing=1 / 64)
    layer.params.register_hook(lambda grad: F.pad(grad[:, 1:], (1, 0)))  # the knots stay put
    before = relative_error(layer(x), equalised)
    train(layer.parameters(), lambda: F.mse_loss(layer(x), equalised), 0.3, 300)
    after = relative_error(layer(x), equalised)
    require("the error after training", after, before / 10)
    print("  A ReLU learns, for each colour, the curve that equalises the photograph's histogram.")
    print(f"  Its error falls from {before:.1%} to {after:.1%}.")
    levels = torch.linspace(0, 1, 200)
    for colour, curve in zip("rgb", layer(levels.expand(1, 3, -1))[0].detach(), strict=True):
        ax.plot(levels, curve, colour)
    ax.plot(levels, levels, "k:", label="at the start")
    ax.set(xlabel="each colour's level, and its learned curve")
    ax.legend(frameon=False)

    def in_torch(x: Tensor) -> Tensor:
        with structops.backend("torch"):
            return layer(x)

    ours, plain = (with_gradient(f, x, layer.params) for f in (layer, in_torch))
    return compete("Forward and backward", ours, plain, "plain torch")


def spectral(ax: Axes) -> str:
    grey = photograph().mean(0)[:512]
    # Each of 256 tiles has 64 patches of 4 × 4 pixels.
    patches = grey.view(16, 8, 4, 16, 8, 4).permute(0, 3, 1, 4, 2, 5).reshape(256, 64, 16)
    patches = patches - patches.mean(1, keepdim=True)
    identity = torch.eye(16).expand(256, 16, 16)
    covariances = patches.mT @ patches / 64 + 1e-3 * identity
    roots = structops.inv_sqrtm(covariances)
    error = relative_error(roots @ covariances @ roots, identity)
    require("the whitened covariances' distance from the identity", error, 1e-4)
    print("  Inverse square roots of 256 covariances whiten the photograph, tile by tile.")
    print(f"  The whitened covariances are within {error:.0e} of the identity.")
    white = (patches @ roots).view(16, 16, 8, 8, 4, 4).permute(0, 2, 4, 1, 3, 5)
    show(ax, grey, 0.5 + white.reshape(512, 512) / 4, vmin=0, vmax=1)
    ax.set(xlabel="the photograph, and its whitened tiles")

    def by_eigh() -> Sequence[Tensor]:
        values, vectors = torch.linalg.eigh(covariances)
        return [vectors * values.rsqrt()[:, None] @ vectors.mT]

    return compete("Forward", lambda: [structops.inv_sqrtm(covariances)], by_eigh, "linalg.eigh")


def interpolation(ax: Axes) -> str:
    metres = torch.tensor(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]).float()
    everywhere = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in metres.shape))
    heights = ((metres - metres.mean()) / metres.std()).flatten()
    known, unknown = torch.randperm(len(heights)).tensor_split([20_000])
    x, y = everywhere[known], heights[known]
    grid = {"grid_size": 128, "grid_bounds": [(0, 1)] * 2}

    def kernel(wrap: Callable[[Any], Any] = lambda base: base) -> Any:
        base = gpytorch.kernels.RBFKernel().initialize(lengthscale=0.012)
        return gpytorch.kernels.ScaleKernel(wrap(base)).initialize(outputscale=0.4)

    def ours() -> Sequence[Tensor]:
        model = GridGP(kernel(), **grid, mean="zero", noise=0.01)
        return [model.fit(x, y, steps=0).predict(everywhere)]

    def stock() -> Sequence[Tensor]:
        model = exact_gp(kernel(partial(gpytorch.kernels.GridInterpolationKernel, **grid)), x, y)
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            return [model.eval()(everywhere).mean]

    (mean,) = ours()
    error = ((mean - heights)[unknown].square().mean().sqrt() * metres.std()).item()
    require("the map's error in metres", error, 20)
    print(f"  A Gaussian process maps a terrain from {len(y):,} surveyed heights.")
    print(f"  It is off by {error:.0f} m elsewhere, where heights vary by {metres.std():.0f} m.")
    show(ax, mean.view_as(metres), cmap="terrain")
    ax.set(xlabel="the map of the Jacksboro fault")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # GPyTorch's, on its sparse tensors
        # By default GPyTorch stops its conjugate gradients early, so its map is a little off.
        return compete("From the data to the map", ours, stock, "GPyTorch", limit=0.05)


def vecchia(ax: Axes) -> str:
    metres = torch.tensor(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]).float()
    metres = metres[:120, :280]
    pixels = torch.cartesian_prod(*map(torch.arange, metres.shape))
    everywhere, heights = pixels * torch.tensor([92.5, 74.5]), metres.flatten()
    surveyed = (torch.rand(len(heights)) < 0.3) & ((pixels[:, 1] - 140).abs() > 15)
    x, y = everywhere[surveyed], heights[surveyed]
    model = VecchiaGP().fit(x, y, progress=False)
    mean, std = model.predict(everywhere, return_std=True)
    within = (mean - heights).abs() < 1.96 * (std.square() + model.noise).sqrt()
    held = within[~surveyed].float().mean().item()
    require("the intervals' distance from 95%", abs(held - 0.95), 0.04)
    print(f"  Kriged from {len(y):,} raw heights, 95% intervals hold {held:.0%} of the others.")
    show(ax, mean.view_as(metres), model.sample(everywhere).view_as(metres), cmap="terrain")
    ax.set(xlabel="a map, which is smooth in the strip without data, and a simulation")
    x, y = x[::4], y[::4]  # plain torch is slow
    given = vecchia_neighbors(x), *(t.item() for t in (model.lengthscale, model.outputscale)), 1.0

    def means(backend: str, x: Tensor) -> Tensor:
        with structops.backend(backend):
            return structops.vecchia_conditional(x, x, y - y.mean(), *given)[0]

    ours, plain = (with_gradient(partial(means, name), x) for name in ("native", "torch"))
    return compete("The conditionals, forward and backward", ours, plain, "plain torch")


def affine(ax: Axes) -> str:
    size, identity = (64, 1, 128, 128), torch.eye(2, 3)
    portrait = F.avg_pool2d(photograph().mean(0)[None, None, :512], 4).expand(size)
    ours, stock = (
        partial(function, size=size, align_corners=False)
        for function in (structops.affine_grid, F.affine_grid)
    )

    def warp(pictures: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(pictures, grid, padding_mode="border", align_corners=False)

    shaken = warp(portrait, stock(identity + 0.04 * torch.randn(64, 2, 3)))
    theta = identity.repeat(64, 1, 1).requires_grad_()
    train([theta], lambda: F.mse_loss(warp(shaken, ours(theta)), portrait), 0.01, 60)
    aligned = warp(shaken, ours(theta))
    before, after = relative_error(shaken, portrait), relative_error(aligned, portrait)
    require("the error after aligning", after, before / 2)
    print("  Gradients through affine_grid align 64 shaken copies of the photograph.")
    print(f"  Their error falls from {before:.1%} to {after:.1%}.")
    show(ax, shaken.mean((0, 1)), aligned.mean((0, 1)), vmin=0, vmax=1)
    ax.set(xlabel="the mean of 64 shaken copies, and once aligned")
    grids = with_gradient(ours, theta), with_gradient(stock, theta)
    return compete("The grids, forward and backward", *grids, "F.affine_grid")


def recurrent(ax: Axes) -> str:
    path = cbook.get_sample_data("membrane.dat", asfileobj=False)
    voltage = torch.from_numpy(np.fromfile(path, np.float32))
    voltage = (voltage - voltage.mean()) / voltage.std()
    ahead, seen, held_out = 3, voltage[:9000], voltage[9000:10_000, None, None]
    windows = seen.unfold(0, 100 + ahead, 1).T[..., None]
    lstm, head = structops.nn.VarLSTM(1, 64, dropout=(0, 0.1)), nn.Linear(64, 1)

    def loss() -> Tensor:
        batch = windows[:, torch.randint(windows.shape[1], (16,))]
        return F.mse_loss(head(lstm(batch[:-ahead])[0]), batch[ahead:])

    train([*lstm.parameters(), *head.parameters()], loss, 0.01, 300)
    forecast, truth = head(lstm.eval()(held_out[:-ahead])[0]).detach(), held_out[ahead:]
    naive, error = relative_error(held_out[:-ahead], truth), relative_error(forecast, truth)
    require("the forecast's error", error, 0.8 * naive)
    print(
        f"  An LSTM with variational dropout forecasts a neuron's voltage, {ahead} samples ahead."
    )
    print(f"  Its error on held-out data is {error:.0%}; repeating the last value has {naive:.0%}.")
    ax.plot(truth[-300:, 0, 0], "k", linewidth=1, label="recorded")
    ax.plot(forecast[-300:, 0, 0], label="forecast")
    ax.set(xlabel="a neuron's voltage, over 300 samples", yticks=[])
    ax.legend(frameon=False, loc="upper left", ncols=2)
    ax.margins(y=0.2)

    def seeded(run: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)  # so that both drop the same units
        return run(x)[0]

    ours, loop = (
        with_gradient(partial(seeded, run), windows[:100, :8000:1000], *lstm.parameters())
        for run in (lstm.train(), partial(plain_loop, lstm))
    )
    return compete("Forward and backward", ours, loop, "a Python loop")


FAMILIES = {
    "Butterflies": butterfly,
    "Learned activations": piecewise,
    "Eigenvectors": spectral,
    "Interpolation": interpolation,
    "Affine maps": affine,
    "Recurrent layers": recurrent,
    "Vecchia conditionals": vecchia,
}


def main() -> str | None:
    torch.set_num_threads(threads := min(2, torch.get_num_threads()))
    print(f"structops {structops.__version__}. CPU threads: {threads}.")
    figure = Figure(figsize=(12, 8.6), layout=ConstrainedLayoutEngine(wspace=0.05, hspace=0.08))
    axes = figure.subplot_mosaic("abc;def;ggg", height_ratios=[1, 1, 0.8]).values()
    for ax, (family, run) in zip(axes, FAMILIES.items(), strict=True):
        print(f"\n{family}", flush=True)
        torch.manual_seed(0)
        try:
            with structops.backend("native"):
                ax.set_title(f"{family}\n{run(ax)}")
        except WrongResult as error:
            return f"FAILED: {error}."
    figure.savefig(PICTURE, dpi=120)
    print(f"\nEvery result agrees with its peer's. The picture is in {PICTURE}.")
    print("`structops check` tests every operator, and `structops bench` times them.")
    return None


if __name__ == "__main__":
    sys.exit(main())
