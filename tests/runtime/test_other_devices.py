"""Autocast on devices that are not here: with its switch set, and on tensors without data."""

from contextlib import contextmanager

import pytest
import torch
from support import assert_agree
from torch._subclasses import FakeTensorMode

import structops
from structops.runtime.internals import nothing_intercepts

LAYERS = [structops.nn.Butterfly, structops.nn.Monarch]


@contextmanager
def autocast_switched_on(device):
    """`torch.autocast` would refuse a device that is absent."""
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)


@pytest.mark.parametrize("device", torch._C._autocast_supported_devices())
def test_no_devices_autocast_is_overlooked(device):
    x = torch.ones(4)
    kind = {"is_cpu": device == "cpu", "is_cuda": device == "cuda", "device": torch.device(device)}
    there = x.as_subclass(type("OnDevice", (torch.nn.Parameter,), kind))
    with autocast_switched_on(device):
        assert not nothing_intercepts((there,))
        y = structops.hadamard_transform(x)
    assert nothing_intercepts((there,))
    assert y.tolist() == [4, 0, 0, 0]
    assert y.dtype == (torch.bfloat16 if device == "cpu" else torch.float32)


@pytest.mark.parametrize("build", LAYERS)
def test_layers_train_under_an_autocast_that_torchs_own_test_misses(
    build, monkeypatch, each_backend
):
    model, x = torch.nn.Sequential(build(8, 8), build(8, 8)), torch.randn(3, 8)

    def results():
        with torch.autocast("cpu"):
            y = model(x)
        return y, *torch.autograd.grad(y.sum(), list(model.parameters()))

    expected = results()
    monkeypatch.setattr(torch._C, "_is_any_autocast_enabled", lambda: False)
    assert expected[0].dtype == torch.bfloat16
    assert_agree(results(), expected, 0)


@pytest.mark.parametrize("device", ["mps", "xpu", "mtia"])
def test_a_product_takes_the_devices_autocast_dtype(device):
    with FakeTensorMode():
        weight, x = torch.empty(2, 2, 4, device=device), torch.empty(3, 2, 4, device=device)
        with autocast_switched_on(device):
            y = structops.butterfly_factor_mult(weight, x)
    assert (y.device.type, y.dtype) == (device, torch.get_autocast_dtype(device))
