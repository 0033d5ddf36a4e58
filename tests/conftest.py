import gc
import os
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
from emulation import emulated
from support import GPU, threads

import structops

# Or Inductor builds and runs a trial program for each instruction set that the CPU has.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, Phase, settings

    # The same examples every time. HYPOTHESIS_EXAMPLES asks for more, and does not shrink them.
    settings.register_profile(
        "seeded",
        max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "40")),
        derandomize=True,
        database=None,
        phases=[Phase.generate] + [Phase.shrink] * ("HYPOTHESIS_EXAMPLES" not in os.environ),
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lives to the end, so the garbage collector may pass it by."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The derivation under the emulator would only repeat the derivation on the CPU."""
    for item in items:
        slow = "emulated" in item.name and item.get_closest_marker("full_on_emulator")
        if slow or item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.full)

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("each_backend") == "torch" and "emulated" in item.callspec.id

    items[:] = [item for item in items if not repeats(item)]


@pytest.fixture
def row(request):
    """An operator's row on a device. "emulated" has CPU tensors run the CUDA kernels."""
    row, device = request.param
    with emulated(row.family) if device == "emulated" else nullcontext():
        yield row.on("cpu" if device == "emulated" else device)


@pytest.fixture(scope="session", autouse=True)
def fresh_inductor_cache(tmp_path_factory):
    """Inductor's cache would keep an old backward formula alive."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def native_unless_told_otherwise():
    """A kernel that cannot be built fails the tests, instead of the fallback passing them."""
    with structops.backend("native"):
        yield


@pytest.fixture(autouse=True)
def one_thread_above_the_kernels(request):
    """These folders have no kernels, and their matrices are too small to gain by more threads."""
    with threads(1) if request.path.parent.name in ("gp", "models") else nullcontext():
        yield


@pytest.fixture(params=["native", "torch"])
def each_backend(request, native_unless_told_otherwise):
    with structops.backend(request.param):
        yield request.param


@pytest.fixture(params=["cpu", "derivation", "emulated", *GPU])
def device(request, native_unless_told_otherwise):
    """Each way to run the family that names the test's folder, as the device for its tensors."""
    name = request.param
    with (
        structops.backend("torch" if name == "derivation" else "native"),
        emulated(request.path.parent.name) if name == "emulated" else nullcontext(),
    ):
        yield "cuda" if name == "cuda" else "cpu"
