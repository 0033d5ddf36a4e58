"""`VecchiaGP` as a module: its arguments, state and copies."""

import copy
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support import assert_agree, kernels_run_by, needs_gpu, python
from torch.testing import assert_close

import structops
from structops.gp import VecchiaGP, calibration


def data(count=200, d=2):
    source = torch.Generator().manual_seed(0)
    x = torch.randint(1000, (count, d), generator=source).double()
    return x, (50 * (x / 200).sin().sum(1) + 5 * torch.randn(count, generator=source)).round()


def fitted(**options):
    return VecchiaGP(**options).fit(*data(), progress=False)


def test_it_needs_no_gpytorch():
    code = """
import sys; sys.modules['gpytorch'] = sys.modules['linear_operator'] = None
from structops.gp import VecchiaGP
x = [i / 9 for i in range(99)]
print(VecchiaGP().fit(x, x).predict([4.05]).round(2))
"""
    result = python("-c", code)
    assert result.stdout == "[4.05]\n" and "log likelihood" in result.stderr


def test_the_kernels_run_and_the_derivation_agrees():
    kernels = set(kernels_run_by(lambda: fitted().predict(data()[0])))
    assert kernels == {"vecchia_conditional", "vecchia_conditional_vjp"}
    with structops.backend("torch"):
        plain = fitted(num_neighbors=5).predict(data()[0], True)
    assert_agree(fitted(num_neighbors=5).predict(data()[0], True), plain, 1e-7)


def test_data_of_any_kind_give_the_same_and_results_come_in_that_kind():
    pandas = pytest.importorskip("pandas")
    x, y = data()
    expected = fitted().predict(x)
    for convert in (torch.Tensor.float, torch.Tensor.short, torch.Tensor.tolist, pandas.DataFrame):
        found = VecchiaGP().fit(convert(x), convert(y), progress=False).predict(convert(x))
        assert isinstance(found, torch.Tensor if torch.is_tensor(convert(x)) else numpy.ndarray)
        assert_close(torch.as_tensor(found), expected, check_dtype=False)


def test_shapes_of_predictions_and_draws():
    x, y = data()
    gp = VecchiaGP().fit(x, y, covariates=x[:, 0].sin(), progress=False)
    for shape in [(4, 5), (0,), (1,)]:
        new, z = torch.rand(*shape, 2), torch.rand(shape)
        mean, std = gp(new, True, covariates=z[..., None])
        assert mean.shape == std.shape == shape and mean.dtype == torch.float32
        assert gp.sample(new.numpy(), 3, covariates=z.numpy()).shape == (3, *shape)
        assert gp.sample(new, 0, covariates=z).shape == (0, *shape)


def test_draws_follow_a_generator_and_nothing_else_is_random():
    state, x = torch.get_rng_state(), data()[0] + 0.5
    first, again = (fitted().sample(x, 2, generator=torch.Generator().manual_seed(1)) for _ in "12")
    assert first.equal(again) and torch.get_rng_state().equal(state)
    assert not fitted().sample(x, 2).equal(fitted().sample(x, 2))


def test_without_data_it_is_the_prior():
    gp = VecchiaGP()
    gp.outputscale = 9
    assert_close(gp.predict(torch.rand(4, 3), True), (torch.zeros(4), torch.full((4,), 3.0)))
    assert gp.log_marginal_likelihood() == 0


def test_predictions_follow_what_is_set():
    gp, (x, y) = fitted(ard=True), data()
    gp.predict(x)
    gp.lengthscale, gp.outputscale, gp.noise = numpy.array([30, 400]), torch.tensor(7.0), 0.5
    gp.num_neighbors = 7
    fresh = VecchiaGP(ard=True, num_neighbors=7)
    fresh.lengthscale, fresh.outputscale, fresh.noise = [30, 400], 7, 0.5
    assert_agree(gp.predict(x, True), fresh.fit(x, y, steps=0).predict(x, True), 0)
    assert_close(fresh.lengthscale.tolist(), [30.0, 400.0])


@pytest.mark.parametrize("name", ["lengthscale", "outputscale", "noise"])
def test_a_frozen_value_stays_and_a_bad_one_is_refused(name):
    gp = VecchiaGP()
    setattr(gp, name, 30)
    gp.get_parameter(f"log_{name}").requires_grad_(False)
    gp.fit(*data(), progress=False)
    for bad in (-1, math.nan, math.inf, [1, 2], [], "1", None, *[0] * (name != "noise")):
        with pytest.raises((ValueError, TypeError), match=f"^{name} must .* got "):
            setattr(gp, name, bad)
    assert_close(getattr(gp, name).item(), 30.0)
    assert all(abs(p) > 2.5 for p in gp.parameters())


def test_a_frozen_noise_outlasts_a_known_one_and_a_zero_can_be_trained():
    gp = VecchiaGP().fit(*data(), noise=20, steps=0)
    optimiser = torch.optim.Adam(gp.parameters(), weight_decay=0.1)
    (-gp.log_marginal_likelihood()).backward()
    optimiser.step()
    assert gp.noise == 0 and gp.predict(data()[0]).isfinite().all()
    gp.noise = 1
    gp.log_noise.requires_grad_(False)
    assert gp.fit(*data(), noise=20, steps=0).fit(*data(), steps=0).noise == 1


def test_dummies_are_covariates_and_a_checkpoint_knows_its_columns():
    pandas = pytest.importorskip("pandas")
    (x, y), groups = data(), torch.arange(200) % 3
    dummies = pandas.get_dummies(groups.numpy(), drop_first=True)
    gp = VecchiaGP()
    gp.load_state_dict(VecchiaGP().fit(x, y, covariates=dummies, steps=0).state_dict())
    assert gp.predict(x, covariates=dummies).equal(
        gp.predict(x, covariates=torch.eye(3).bool()[groups, 1:])
    )
    with pytest.raises(ValueError, match=r"^covariates must have the columns"):
        gp.predict(x, covariates=dummies[[2, 1]])


def test_a_frozen_noise_of_zero_stays_zero():
    gp, x = VecchiaGP(), data()[0]
    gp.noise = 0
    gp.log_noise.requires_grad_(False)
    assert gp.fit(x, (x / 200).sin().sum(1), progress=False).noise == 0 and gp.lengthscale > 100


def test_a_refit_forgets_and_may_have_other_dimensions():
    gp, (x, y) = fitted(ard=True), data(300, 3)
    fresh = VecchiaGP(ard=True).fit(x, y, progress=False)
    assert_agree(gp.fit(x, y, progress=False).predict(x), fresh.predict(x), 1e-3)


@pytest.mark.parametrize("assign", [False, True])
def test_copies_and_a_checkpoint_in_a_fresh_model_hold_everything(assign):
    (x, y), z = data(), torch.rand(200, 2)
    gp = VecchiaGP("matern12", num_neighbors=7, ard=True, mean="linear")
    gp.fit(x, y, covariates=z, noise=z[:, 0], progress=False)
    torch.save(gp.state_dict(), file := io.BytesIO())
    fresh = VecchiaGP(device="meta" if assign else None)
    assert "points=0" in repr(fresh)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    expected = gp.log_marginal_likelihood(), *gp.predict(x + 1, True, covariates=z)
    for other in (fresh, copy.deepcopy(gp).half(), pickle.loads(pickle.dumps(gp))):
        found = other.log_marginal_likelihood(), *other.predict(x + 1, True, covariates=z)
        assert_agree(found, expected, 0)
        assert repr(other) == repr(gp)


def test_it_keeps_its_own_copy_of_the_data():
    x, y = data()
    gp = VecchiaGP().fit(x.requires_grad_(), y, progress=False)
    y.zero_()
    assert gp.targets.equal(data()[1]) and not gp.points.requires_grad


def test_inference_mode_and_threads():
    x, y = data()
    with torch.inference_mode():
        gp = VecchiaGP(ard=True).fit(x.clone(), y.clone(), progress=False)
        gp.lengthscale = gp.lengthscale * 1
        assert gp.sample(x.clone(), 2).isfinite().all()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gp.predict, [x] * 4))
    assert_agree(found, [fitted(ard=True).predict(x)] * 4)
    gp.log_marginal_likelihood().backward()
    gp.predict(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize("looks", [0, 30])
def test_ctrl_c_leaves_the_data_and_the_best_so_far(looks, monkeypatch):
    look_at, calls = calibration.look_at, iter(range(looks))

    def interrupted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return look_at(*args)

    monkeypatch.setattr(calibration, "look_at", interrupted)
    gp, (x, y) = VecchiaGP(), data()
    with pytest.raises(KeyboardInterrupt):
        gp.fit(x, y, progress=False)
    assert (gp.lengthscale > 100) == bool(looks) and (gp.predict(x) - y).std() < 10


def test_it_warns_if_it_does_not_converge():
    with pytest.warns(RuntimeWarning, match="has not converged after 1 steps"):
        VecchiaGP("rbf").fit(data()[0], data()[0].sum(1).square(), steps=1, progress=False)


def test_bad_data_are_refused_and_change_nothing():
    gp, (x, y) = fitted(mean="linear"), data()
    before, row = copy.deepcopy(gp.state_dict()), torch.tensor(17)
    for changes, error, message in [
        ({"x": x.index_fill(0, row, math.nan)}, ValueError, "x must be finite, got nan in row 17$"),
        ({"y": y.index_fill(0, row, math.inf)}, ValueError, "y must be finite, got inf in row 17$"),
        ({"covariates": y.index_fill(0, row, math.nan)}, ValueError, "covariates must .* row 17$"),
        (
            {"noise": y.abs().index_fill(0, row, -1)},
            ValueError,
            "noise must be at least 0.* row 17$",
        ),
        ({"noise": y.abs()[1:]}, ValueError, r"noise must have shape \(200,\)"),
        (
            {"x": x.index_copy(0, row, x[3:4]), "noise": 0},
            ValueError,
            r"y must have one value .* 17\]$",
        ),
        ({"noise": "small"}, TypeError, "noise must"),
        ({"covariates": x[1:]}, ValueError, "covariates must have shape"),
        ({"covariates": 0 * y + 3}, ValueError, "covariates must give 4 independent"),
        ({"covariates": x.sum(1)}, ValueError, "covariates must give 4 independent"),
        ({"x": x[:, [0, 0]]}, ValueError, "x must give 3 independent"),
        ({"x": x.repeat(1, 17)}, ValueError, "x must have shape"),
        ({"x": x[None]}, ValueError, "x must have shape"),
        ({"y": y[1:]}, ValueError, "y must have shape"),
        ({"steps": -1}, ValueError, "steps must"),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            gp.fit(**{"x": x, "y": y} | changes)
    assert_close(gp.state_dict(), before, rtol=0, atol=0)


def test_bad_questions():
    pandas = pytest.importorskip("pandas")
    (x, y), z = (
        data(),
        pandas.DataFrame(numpy.random.default_rng(0).random((200, 2)), columns=[*"ab"]),
    )
    gp = VecchiaGP().fit(x, y, covariates=z, steps=0)
    for call, message in [
        (lambda: gp.predict(x), "covariates must be given"),
        (lambda: fitted().predict(x, covariates=z), "covariates must be None"),
        (lambda: gp.predict(x, covariates=z[["b", "a"]]), "covariates must have the columns"),
        (lambda: gp.predict(x[1:], covariates=z), r"covariates must have shape \(199, 2\)"),
        (lambda: gp.predict(x[:, :1], covariates=z), r"x must have shape \(N, 2\)"),
        (lambda: gp.sample(x, -1, covariates=z), "count must"),
        (lambda: gp.sample(x, 2**40, covariates=z), "x and count must"),
        (lambda: VecchiaGP(num_neighbors=513).fit(*data(999)), "num_neighbors must be at most"),
        (
            lambda: VecchiaGP(num_neighbors=10**6).fit(*data(20_000)),
            "num_neighbors must be at most",
        ),
    ]:
        with pytest.raises(ValueError, match=f"^{message}"):
            call()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kernel", "matern"),
        ("kernel", None),
        ("num_neighbors", 0),
        ("ard", 1),
        ("mean", "quadratic"),
    ],
)
def test_bad_arguments(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must .* got "):
        VecchiaGP(**{name: value})


@needs_gpu
@pytest.mark.parametrize("kernel", ["matern32", "rbf"])
def test_on_a_gpu(kernel):
    x, y = (t.cuda() for t in data())
    gp = VecchiaGP(kernel, ard=True, device="cuda").fit(x, y, progress=False)
    expected = fitted(kernel=kernel, ard=True).predict(x.cpu(), True)
    assert_agree([t.cpu() for t in gp.predict(x, True)], expected, 1e-5)
    assert (gp.sample(x, 400).std(0).cpu() / expected[1] - 1).abs().max() < 0.25
