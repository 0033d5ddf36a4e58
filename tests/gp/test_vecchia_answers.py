"""`VecchiaGP` against a dense Gaussian process, written out here."""

import math

import pytest
import torch
from support import assert_agree
from torch.testing import assert_close

from structops._testing.vecchia import dense_covariance
from structops.gp import VecchiaGP
from structops.vecchia.arguments import KERNELS

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def dense(kernel, scales, x, y, H, new, h):
    """The log likelihood, and the mean and covariance at `new`. H and h are the features."""
    lengthscale, outputscale, noise = scales
    K, k, prior = (
        outputscale * dense_covariance(kernel, a, b, lengthscale)
        for a, b in [(x, x), (x, new), (new, new)]
    )
    K = K + (noise * torch.ones_like(y)).diag()
    inverse = K.inverse()
    unknown = (H.T @ inverse @ H).inverse()
    beta, r = unknown @ H.T @ inverse @ y, h - k.T @ inverse @ H
    rest = y - H @ beta
    value = -(rest @ inverse @ rest + K.logdet() + len(y) * math.log(2 * math.pi)) / 2
    return value, h @ beta + k.T @ inverse @ rest, prior - k.T @ inverse @ k + r @ unknown @ r.T


def model(kernel, scales, **options):
    gp = VecchiaGP(kernel, **options)
    gp.lengthscale, gp.outputscale, gp.noise = scales
    return gp


def field(kernel, x, lengthscale):
    K = dense_covariance(kernel, x, x, lengthscale) + 1e-11 * torch.eye(len(x))
    return torch.linalg.cholesky(K) @ torch.randn(len(x), dtype=torch.float64)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(("count", "tolerance"), [(40, 1e-9), (10**6, 1e-9), (38, 1e-3)])
def test_with_all_neighbours_it_is_the_exact_gp(kernel, mean, known, count, tolerance):
    x, new, z, z_new, y = rand(40, 2), 2 * rand(9, 2), 5 + rand(40, 2), 5 + rand(9, 2), 9 + rand(40)
    scales = x.new_tensor([0.2, 0.3]), 1.5, 0.05 + rand(40) if known else 0.1
    gp = model(kernel, (*scales[:2], 0.1), num_neighbors=count, ard=True, mean=mean)
    gp.fit(x, y, covariates=z, noise=scales[2] if known else None, steps=0)
    width = {"zero": 0, "constant": 1, "linear": 3}[mean]
    H, h = (
        torch.cat([torch.cat([p[:, :1] * 0 + 1, p], 1)[:, :width], c], 1)
        for p, c in [(x, z), (new, z_new)]
    )
    value, expected, covariance = dense(kernel, scales, x, y, H, new, h)
    found = gp.log_marginal_likelihood(), *gp.predict(new, True, covariates=z_new)
    assert_agree(found, [value, expected, covariance.diagonal().sqrt()], tolerance)


@pytest.mark.parametrize("count", [5, 60])
def test_the_likelihood_and_the_mean_have_their_gradients(count):
    x = rand(60, 2)
    gp = model("matern52", ([0.2, 0.3], 1.5, 0.1), num_neighbors=count, ard=True)
    gp.fit(x, (5 * x).sin().sum(1), steps=0).log_marginal_likelihood().backward()
    for parameter in gp.parameters():
        values = []
        for step in (1e-6, -2e-6, 1e-6):
            parameter.data += step
            values.append(gp.log_marginal_likelihood().detach())
        assert_close(parameter.grad.sum(), (values[0] - values[1]) / 2e-6, rtol=1e-6, atol=0)
    assert torch.autograd.gradcheck(gp.predict, rand(4, 2).requires_grad_())


def surveys(u):
    return {
        "even": u,
        "repeats": u[:30].repeat(20, 1),
        "clusters": u[:30].repeat(20, 1) + 1e-4 * u,
        "tracks": torch.stack([u[:, 0], (5 * u[:, 1]).round() / 5], 1),
    }


@pytest.mark.parametrize("name", ["even", "repeats", "clusters", "tracks"])
@pytest.mark.parametrize("noise", [1e-8, 0.2])
def test_hard_surveys_are_fitted_and_mapped_as_the_exact_gp_does(name, noise):
    x, new = surveys(rand(600, 2))[name], rand(200, 2)
    y = field("matern32", x, 0.3) + noise**0.5 * torch.randn(600)
    gp = VecchiaGP().fit(x, y, progress=False)
    learned = [t.detach() for t in (gp.lengthscale, gp.outputscale, gp.noise)]
    rest = x, y, torch.ones(600, 1).double(), new, torch.ones(200, 1).double()
    value, expected, covariance = dense("matern32", learned, *rest)
    assert value > dense("matern32", (0.3, 1, noise), *rest)[0] - 1
    (mean, std), exact = gp.predict(new, True), covariance.diagonal().sqrt()
    assert ((mean - expected) / exact).square().mean().sqrt() < 0.35
    assert (std / exact).min() > 0.97 and (std / exact).mean() < 1.06


def test_thousands_of_readings_at_a_station_all_count():
    x = rand(8, 2).repeat(2500, 1)
    y = x.sum(1) + torch.randn(len(x))
    gp = model("matern32", (0.3, 1, 1), mean="zero").fit(x, y, steps=0)
    pooled = model("matern32", (0.3, 1, 1 / 2500), mean="zero")
    pooled.fit(x[:8], y.view(-1, 8).mean(0), steps=0)
    assert_agree(gp.predict(x[:50] + 0.01, True), pooled.predict(x[:50] + 0.01, True), 1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
def test_exact_data_are_interpolated_also_where_points_repeat(kernel):
    x = rand(300, 2).repeat(2, 1)
    y = (4 * x).sin().prod(1)
    for noise in (None, 0):
        mean, std = VecchiaGP(kernel).fit(x, y, noise=noise, progress=False).predict(x, True)
        assert (mean - y).abs().max() < 1e-3 and std.max() < 1e-3


@pytest.mark.parametrize("count", [20, 300])
def test_fit_ends_at_a_maximum(count):
    x = rand(300, 2)
    y = field("matern52", x, x.new_tensor([0.1, 0.4])) + 0.1 * torch.randn(300)
    gp = VecchiaGP("matern52", num_neighbors=count, ard=True).fit(x, y, progress=False)
    gp.log_marginal_likelihood().backward()
    assert max(p.grad.abs().max() for p in gp.parameters()) < 0.3


def test_ard_finds_the_axes_that_matter_among_ten_in_their_own_units():
    units, (x, new) = 10.0 ** torch.arange(-4, 6).double(), rand(2, 1500, 10)
    truth, held_out = ((6 * p[:, 2]).sin() * (5 * p[:, 7]).cos() for p in (x, new))
    gp = VecchiaGP("matern52", ard=True)
    gp.fit(x * units, truth + 0.05 * torch.randn(1500), progress=False)
    assert set((gp.lengthscale / units).argsort()[:2].tolist()) == {2, 7}
    assert (gp.predict(new * units) - held_out).square().mean().sqrt() < 0.02


@pytest.mark.parametrize("ard", [False, True])
@pytest.mark.parametrize(
    ("unit", "origin", "size", "level"),
    [(74.3, 4e6, 30, 1500), (1e-12, 0, 1e-15, 0), (1e9, 0, 1e20, 0)],
)
def test_units_rescale_the_answer(ard, unit, origin, size, level):
    lattice = torch.cartesian_prod(torch.arange(33.0), torch.arange(33.0)).double()
    x, new = lattice[torch.randperm(len(lattice))].tensor_split([700])
    z, z_new = (p[:, 0].sin() for p in (x, new))
    y = field("matern32", x, 6.0) + z + 0.1 * torch.randn(700)
    unit = unit * x.new_tensor([1, 1000 if ard else 1])
    plain = VecchiaGP(ard=ard).fit(x, y, covariates=z, progress=False)
    raw = VecchiaGP(ard=ard)
    raw.fit(x * unit + origin, y * size + level, covariates=z * size + level, progress=False)
    mean, std = raw.predict(new * unit + origin, True, covariates=z_new * size + level)
    assert_agree(
        [(mean - level) / size, std / size], plain.predict(new, True, covariates=z_new), 1e-6
    )
    assert_close(raw.noise / size**2, plain.noise, rtol=1e-5, atol=0)


def test_known_noise_and_a_covariate_are_used():
    x, z, variances = rand(3000, 2), rand(3000), torch.tensor([1e-4, 4]).repeat(1500)
    truth = (5 * x).sin().prod(1) + 7 * z
    y = truth + variances.sqrt() * torch.randn(3000)
    gp = VecchiaGP("matern52").fit(x, y, covariates=z, noise=variances, progress=False)
    mean, std = gp.predict(x, True, covariates=z)
    assert gp.noise == 0 and (mean - truth).std() < 0.01
    assert ((mean - truth).abs() < 2 * std).double().mean() > 0.93
    assert 1.5 < gp.fit(x, y, covariates=z, progress=False).noise < 2.5


@pytest.mark.parametrize(
    ("kernel", "d", "count"),
    [*((kernel, 2, 20) for kernel in KERNELS), ("matern52", 5, 40), ("matern32", 2, 120)],
)
def test_draws_have_the_posteriors_mean_and_joint_covariance(kernel, d, count):
    x, y, scales = rand(120, d), rand(120), (0.1 * d, 2.0, 0.01)
    new = torch.cat([rand(30, d), 0.5 + 0.05 * rand(20, d), 9 + rand(5, d), x[:3], x[:3]])
    gp = model(kernel, scales, num_neighbors=count).fit(x, y, steps=0)
    _, mean, covariance = dense(kernel, scales, x, y, 0 * x[:, :1] + 1, new, 0 * new[:, :1] + 1)
    std, draws = gp.predict(new, True)[1], gp.sample(new, 4000)
    mean = gp.predict(new) if kernel == "rbf" else mean  # its draws are about the plain map
    assert ((draws.mean(0) - mean) / std).abs().max() < 0.07
    assert ((draws.T.cov() - covariance) / std.outer(std)).abs().max() < 0.17
    steps = covariance.diff(dim=0).diff(dim=1).diagonal()  # between points that are close, too
    assert_close(draws.diff().std(0), steps.sqrt(), rtol=0.15, atol=0)


@pytest.mark.parametrize("points", [0, 50])
def test_many_draws_from_the_prior_or_the_exact_model(points):
    gp = model("matern32", (0.01, 4, 0.1), num_neighbors=50).fit(
        rand(points), rand(points), steps=0
    )
    new = torch.linspace(0, 1, 5000).double()
    mean, std = gp.predict(new, True)
    assert abs(((gp.sample(new, 100) - mean) / std).std() - 1) < 0.04


@pytest.mark.parametrize("count", [1, 2, 3, 22])
def test_very_few_points_and_constant_targets(count):
    for x in (rand(count, 2), torch.ones(count, 2)):
        mean, std = VecchiaGP().fit(x, 0 * x[:, 0] + 7, progress=False).predict(rand(3, 2), True)
        assert (mean - 7).abs().max() < 1e-9 and std.isfinite().all()


@pytest.mark.full
def test_a_million_points():
    x, new = rand(10**6, 2), rand(10**4, 2)
    truth, held_out = ((40 * p).sin().prod(1) for p in (x, new))
    gp = VecchiaGP("matern52").fit(x, truth + 0.1 * torch.randn(10**6), progress=False)
    mean, std = gp.predict(new, True)
    assert abs(gp.noise - 0.01) < 1e-4 and (mean - held_out).std() < 0.01
    assert ((mean - held_out).abs() < 2 * std).double().mean() > 0.93


def waves(x):
    return (6 * x[:, 0]).sin() * (5 * x[:, 1]).cos()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 8))]
)
@pytest.mark.parametrize("size", [0, 0.2])
def test_a_faint_field_is_found_and_noise_is_not_taken_for_one(size, seed):
    torch.manual_seed(seed)
    x, new = rand(12_000, 2), rand(500, 2)
    gp = VecchiaGP().fit(x, size * waves(x) + torch.randn(len(x)), progress=False)
    smooth = model("matern32", (0.3, 0.01, 1)).fit(x, gp.targets, steps=0)
    assert gp.noise > 0.95 and gp.log_marginal_likelihood() > smooth.log_marginal_likelihood()
    assert (gp.predict(new) - size * waves(new)).std() < 0.8 * 0.2 * waves(new).std()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 8))]
)
def test_one_bad_reading_that_the_pilot_may_miss_counts_as_noise(seed):
    torch.manual_seed(seed)
    y = waves(x := rand(10_000, 2))
    y[17] += 0.5
    found = VecchiaGP().fit(x, y, progress=False).log_marginal_likelihood()
    assert (
        found
        > model("matern32", (0.44, 0.032, 2.4e-5)).fit(x, y, steps=0).log_marginal_likelihood() - 1
    )


@pytest.mark.parametrize("oddity", ["a far point", "two surveys", "a constant column"])
def test_ard_is_not_misled_by_the_spans(oddity):
    x, new = rand(2, 800, 2)
    y, truth = waves(3 * x) + 0.1 * torch.randn(800), waves(3 * new)
    if oddity == "a constant column":
        x, new = (torch.nn.functional.pad(p, (0, 1), value=7) for p in (x, new))
    else:
        x[: 1 if oddity == "a far point" else 400, 0] += 1e6
    gp = VecchiaGP(ard=True).fit(x, y, progress=False)
    assert 0.5 < gp.lengthscale[0] / gp.lengthscale[1] < 1.5
    assert (gp.predict(new) - truth).std() < 0.15


@pytest.mark.parametrize("poor", [25, 1e12])
def test_poor_readings_do_not_crowd_out_precise_ones(poor):
    x, new, noise = rand(2500, 2), rand(500, 2), torch.tensor([1e-3] * 100 + [poor] * 2400).double()
    y = waves(1.5 * x) + noise.clamp(max=25).sqrt() * torch.randn(2500)
    fits = (VecchiaGP().fit(x[:n], y[:n], noise=noise[:n], progress=False) for n in (100, 2500))
    alone, together = ((gp.predict(new) - waves(1.5 * new)).std() for gp in fits)
    assert together < 1.1 * alone


@pytest.mark.parametrize(("kernel", "lengthscale"), [("matern32", 12), ("matern52", 6)])
def test_draws_in_a_gap_are_no_rougher_than_the_field(kernel, lengthscale):
    lattice = torch.cartesian_prod(*[torch.arange(-16.0, 17).double()] * 2)
    x, new = lattice[lattice.norm(dim=1) > 12], lattice[lattice.abs().amax(1) <= 8].view(17, 17, 2)
    y = field(kernel, x, lengthscale)
    fits = (model(kernel, (lengthscale, 1, 1e-6), num_neighbors=m) for m in (20, len(x)))
    ours, exact = (gp.fit(x, y, steps=0).sample(new, 100).diff(2).std() for gp in fits)
    assert abs(ours / exact - 1) < 0.05
