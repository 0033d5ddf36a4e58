from contextlib import nullcontext

import pytest
from emulation import emulated
from support import needs_gpu

import structops


@pytest.fixture(params=["cpu", "derivation", "emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request, native_unless_told_otherwise):
    """Each way to run an operator, as the device to put its tensors on."""
    name = request.param
    with (
        structops.backend("torch" if name == "derivation" else "native"),
        emulated("spectral") if name == "emulated" else nullcontext(),
    ):
        yield "cuda" if name == "cuda" else "cpu"
