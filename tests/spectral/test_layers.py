"""ZCANorm and PCADenoise."""

import copy
from functools import partial

import pytest
import torch
from spectra import randn
from support import assert_agree
from torch import nn
from torch.testing import assert_close

from structops._testing.check import differentiate
from structops.nn import PCADenoise, ZCANorm

each_layer = pytest.mark.parametrize(
    "build", [ZCANorm, partial(PCADenoise, rank=5)], ids=["ZCANorm", "PCADenoise"]
)


def correlated(*shape, seed=1):
    """(N, C, ...), with channels that are mixed and off centre."""
    x = randn(shape[0], *shape[2:], shape[1], seed=seed) @ (randn(shape[1], shape[1], seed=9) + 1)
    return (x + 3).movedim(-1, 1).contiguous()


def by_channel(x):
    return x.movedim(1, 0).flatten(1)


@pytest.mark.parametrize("shape", [(99, 6), (9, 6, 11), (4, 6, 5, 5), (3, 6, 2, 3, 4)], ids=str)
def test_each_group_is_whitened_by_a_symmetric_matrix(shape, each_backend):
    x = correlated(*shape)
    y = ZCANorm(6, groups=2, eps=0, dtype=torch.float64)(x)
    assert y.shape == x.shape and y.is_contiguous()
    for ours, theirs in zip(by_channel(y).chunk(2), by_channel(x).chunk(2), strict=True):
        assert_close(ours @ ours.T / ours.shape[1], torch.eye(3, dtype=torch.float64))
        assert_close(ours @ theirs.T, theirs @ ours.T)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("build", [partial(ZCANorm, 4, 4), partial(PCADenoise, 4, 4)])
def test_at_their_extremes_both_are_batchnorm(build, momentum, affine):
    options = {"eps": 1e-3, "momentum": momentum, "affine": affine, "dtype": torch.float64}
    ours, theirs = build(**options), nn.BatchNorm2d(4, **options)
    for layer in (ours, theirs):
        for i, parameter in enumerate(layer.parameters()):
            parameter.data.copy_(randn(4, seed=i))
    for seed, training in enumerate([True, True, True, False]):
        x = correlated(5, 4, 3, 2, seed=seed)
        assert_agree(*(differentiate(m.train(training), (x,))[0] for m in (ours, theirs)), 1e-10)


def test_evaluation_whitens_by_the_running_statistics():
    layer, x = ZCANorm(5, eps=0, momentum=1, dtype=torch.float64), correlated(40, 5)
    layer(x)
    assert_close([layer.running_mean, layer.running_cov[0]], [x.mean(0), x.T.cov()])
    before = copy.deepcopy(layer.eval().state_dict())
    assert_close(layer(x).T.cov(), torch.eye(5, dtype=torch.float64))
    assert_close(layer(x[:1]), layer(x)[:1])
    assert_close(layer.state_dict(), before)


def test_denoising_is_the_best_approximation_of_its_rank():
    layer, x = PCADenoise(6, 2, eps=0, momentum=1, dtype=torch.float64), correlated(50, 6)
    for correction in (0, 1):
        U, S, Vh = torch.linalg.svd((x - x.mean(0)) / x.std(0, correction=correction))
        assert_close(layer.train(correction == 0)(x), U[:, :2] * S[:2] @ Vh[:2])


def test_gradients_go_through_the_statistics():
    x = correlated(9, 4).requires_grad_()
    assert torch.autograd.gradcheck(ZCANorm(4, dtype=torch.float64), x)
    nearly_rank_one = (randn(9, 1) + 0.1 * randn(9, 4, seed=2)).requires_grad_()
    assert torch.autograd.gradcheck(PCADenoise(4, 1, dtype=torch.float64), nearly_rank_one)


@each_layer
@pytest.mark.parametrize("C", [8, 64])
@pytest.mark.parametrize("trouble", ["dead", "duplicated", "constant", "two samples", "one sample"])
def test_degenerate_batches_train(build, C, trouble, each_backend):
    x, layer = correlated(100, C).float(), build(C)
    x = {
        "dead": x * (torch.arange(C) % 4 == 0),
        "duplicated": x[:, :2].repeat(1, C // 2),
        "constant": torch.full_like(x, 0.3),
        "two samples": x[:2],
        "one sample": x[:1],
    }[trouble]
    for training in (True, False):
        found, _ = differentiate(layer.train(training), (x,))
        assert all(y.isfinite().all() for y in found)


@each_layer
def test_an_empty_batch_changes_nothing(build):
    layer = build(6)
    assert layer(torch.ones(0, 6, 3)).shape == (0, 6, 3)
    assert_close(layer.state_dict(), build(6).state_dict())


@each_layer
def test_channels_last_stays_so(build):
    x = correlated(4, 6, 5, 3).float()
    y = build(6)(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_agree(y, build(6)(x), 1e-4)


@each_layer
def test_autocast_does_not_reach_the_covariance(build):
    x = correlated(50, 6).bfloat16()
    with torch.autocast("cpu"):
        found = build(6)(x)
    assert found.equal(build(6)(x.float()).bfloat16())


@pytest.mark.parametrize(
    ("build", "name", "value", "error"),
    [
        (ZCANorm, "groups", 4, ValueError),
        (ZCANorm, "groups", 0, ValueError),
        (ZCANorm, "eps", -1.0, ValueError),
        (ZCANorm, "momentum", 1.5, ValueError),
        (ZCANorm, "affine", 1, TypeError),
        (ZCANorm, "dtype", torch.complex64, TypeError),
        (PCADenoise, "rank", 7, ValueError),
        (PCADenoise, "rank", 0.5, TypeError),
    ],
)
def test_bad_arguments(build, name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got "):
        build(6, **{name: value})


def test_a_singular_running_covariance_survives_a_change_of_dtype():
    layer, x = ZCANorm(16, momentum=1), (randn(128, 8) @ randn(8, 16, seed=2)).float()
    layer(x)
    assert layer.double().eval()(x.double()).isfinite().all()
    assert layer.bfloat16().float()(x).isfinite().all()


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_statistics_stay_in_float32_in_a_half_precision_layer(build, dtype):
    x = (300 * randn(512, 1) + 15 * randn(512, 8, seed=2)).to(dtype)
    full, assigned = build(8, momentum=None), build(8, momentum=None, dtype=dtype)
    assigned.load_state_dict(
        {k: v.to(dtype) if v.is_floating_point() else v for k, v in build(8).state_dict().items()},
        assign=True,
    )
    halves = [
        build(8, momentum=None, dtype=dtype),
        nn.Sequential(build(8, momentum=None)).to(dtype)[0],
        assigned,
    ]
    for layer in (full, *halves):
        layer(x)
    for layer in (*halves, copy.deepcopy(full).to(dtype)):
        assert layer.weight.dtype == dtype and layer.running_cov.equal(full.running_cov)
        assert layer.eval()(x).equal(full.eval()(x))


@each_layer
@pytest.mark.parametrize("training", [True, False])
def test_autocast_does_not_reach_the_backward(build, training):
    x, layer = (randn(256, 1) + 0.03 * randn(256, 8, seed=2)).float(), build(8).train(training)
    expected, grads = differentiate(layer, (x,))
    torch.compiler.reset()
    with torch.autocast("cpu"):
        for way in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
            assert_agree(differentiate(way, (x,), grads)[0], expected, 1e-6)


@pytest.mark.parametrize("C", [8, 40])
@pytest.mark.parametrize("trouble", ["correlated", "duplicated"])
def test_raw_channels_are_whitened_as_in_float64(C, trouble, each_backend):
    x = 100 * randn(500, 1) + 0.1 * randn(500, C, seed=2)
    x = (x if trouble == "correlated" else 30 * randn(500, C)[:, [0, *range(C - 1)]]).float()
    layer = ZCANorm(C, momentum=1)
    found, (g,) = differentiate(layer, (x,))
    expected, _ = differentiate(ZCANorm(C, dtype=torch.float64), (x.double(),), [g.double()])
    assert_agree([y.double() for y in found], expected, 1e-3)
    assert torch.linalg.eigvalsh(layer.eval()(x).double().T.cov()).max() < 2  # nothing is amplified


def test_sizes_past_the_limits_are_refused():
    for arguments in [(2**24 + 1, 2**24 + 1), (2**16, 2)]:
        with pytest.raises(ValueError, match=r"^num_features.* must be at most"):
            ZCANorm(*arguments)
