"""`structops doctor`: what this machine has, and what to fix."""

import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

import structops
from structops._testing.machine import cpu_name, devices
from structops.runtime.backends import current_backend
from structops.runtime.cuda import CudaTarget
from structops.runtime.loader import (
    cache_folders,
    is_writable,
    load,
    locate,
    prebuilt_folder,
    target_for,
)
from structops.runtime.selftest import recalled
from structops.runtime.toolchain import (
    BuildError,
    families,
    find_compiler,
    find_ninja,
    vector_width,
)


class Finding(NamedTuple):
    """One line of the report. If it is a `problem`, the text says what to do."""

    topic: str
    text: str
    problem: bool = False


def _torch() -> str:
    if torch.__version__ < "2.11":
        raise BuildError(f"{torch.__version__} is too old. Run `pip install 'torch>=2.11'`.")
    return f"{torch.__version__}, {torch.get_num_threads()} threads"


def _cuda() -> str:
    if torch.version.cuda is None:
        return "this torch is not built for NVIDIA GPUs"
    if "cuda" not in devices():
        return f"torch has CUDA {torch.version.cuda}, and sees no GPU"
    gpus = Counter(
        "{} (compute capability {}.{})".format(
            torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i)
        )
        for i in range(torch.cuda.device_count())
    )
    return "; ".join([torch.version.cuda, *(f"{count} × {gpu}" for gpu, count in gpus.items())])


def _nvcc() -> str:
    target = CudaTarget(families()[0])
    nvcc = target.compiler()
    nvcc.try_out(target)
    return f"{nvcc.version}, for {target.variant}"


def _cache() -> str:
    passed = ""
    with suppress(OSError):
        for folder in cache_folders():
            if is_writable(folder):
                return f"{folder}{passed}"
            passed += f"; {folder} cannot be written"
    raise BuildError("no folder can be written. Set STRUCTOPS_CACHE_DIR to one that can.")


def _family(name: str, device: str) -> str:
    path = locate(target_for(name, device), build=False)
    if path is None:
        return "not built yet; the first call will build it"
    load(name, device)
    found = f"{'prebuilt' if path.parent == prebuilt_folder() else 'cached'}: {path.name}"
    if device == "cpu":
        return found
    verdict = recalled(name, torch.device(device)) or "not run yet"
    if verdict.startswith("failed"):
        raise BuildError(f"{found}; self-test {verdict}. Please report this.")
    return f"{found}; self-test {verdict}"


def _examine(topic: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(topic, probe())
    except (BuildError, ValueError) as error:
        return Finding(topic, str(error), problem=True)


def examine() -> Iterator[Finding]:
    """The report. It builds no kernels, but it does load what is there.

    A missing compiler is a problem only if some family has no prebuilt library, and nvcc is looked
    for only if there is a GPU.
    """
    kernels = {
        device: [
            _examine(f"{name}, {device.upper()}", partial(_family, name, device))
            for name in families()
        ]
        for device in devices()
    }
    to_build = {
        device
        for device, findings in kernels.items()
        if not all(finding.text.startswith("prebuilt") for finding in findings)
    }
    yield Finding("structops", f"{structops.__version__}, on Python {platform.python_version()}")
    yield _examine("torch", _torch)
    yield _examine("back end", current_backend)
    yield Finding("vector width", f"{vector_width()}, on {cpu_name()}")
    yield _examine("CUDA", _cuda)
    tools: list[tuple[str, Callable[[], str], bool]] = [
        ("compiler", lambda: find_compiler().version, "cpu" in to_build),
        *[("nvcc", _nvcc, "cuda" in to_build)] * ("cuda" in kernels),
        ("ninja", find_ninja, bool(to_build)),
        ("cache", _cache, bool(to_build)),
    ]
    for topic, probe, needed in tools:
        finding = _examine(topic, probe)
        yield finding._replace(problem=finding.problem and needed)
    yield Finding("prebuilt folder", str(prebuilt_folder()))
    for findings in kernels.values():
        yield from findings
