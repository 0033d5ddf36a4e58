"""`make demo` fails on a wrong result. CI runs it whole."""

import pytest
import torch
from support import threads

from structops.runtime.loader import find_kernel, loaded_kernels


@pytest.mark.parametrize(
    ("family", "name"),
    [("butterfly", "butterfly_multiply_vjp"), ("spectral", "spectral_map")],
)
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_kernel_fails_the_demo(family, name, factor, monkeypatch, tmp_path):
    pytest.importorskip("gpytorch")
    from scripts import demo

    kernel = find_kernel(family, name, "cpu")

    def wrong(*args):
        result = kernel(*args)
        if isinstance(result, torch.Tensor):
            return result * factor
        return tuple(None if x is None else x * factor for x in result)

    monkeypatch.setitem(loaded_kernels, (name, "cpu"), wrong)
    others = {str(i): lambda ax: "" for i in range(len(demo.FAMILIES) - 1)}
    monkeypatch.setattr(demo, "FAMILIES", {family: getattr(demo, family), **others})
    monkeypatch.chdir(tmp_path)
    with threads(1):
        assert demo.main().startswith("FAILED")
    assert not list(tmp_path.iterdir())
