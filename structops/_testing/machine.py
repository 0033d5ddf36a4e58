"""What this machine is."""

import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from structops.runtime.loader import target_for
from structops.runtime.toolchain import BuildError, families, vector_width


def cpu_name() -> str:
    with suppress(OSError, IndexError):
        facts = dict(
            re.findall(
                r"^(model name|cpu family|model)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M
            )
        )
        if len(facts) == 3:
            return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def devices() -> list[str]:
    """The kinds of device on this machine that structops has kernels for."""
    return ["cpu", "cuda"] if torch.cuda.is_available() and torch.version.cuda else ["cpu"]


def machine(device: str = "cpu") -> dict[str, Any]:
    """What a benchmark's figures depend on."""
    try:
        compiler = target_for(families()[0], device).compiler().version
    except BuildError:
        compiler = "none"
    return {
        **({"gpu": torch.cuda.get_device_name()} if device == "cuda" else {}),
        "cpu": cpu_name(),
        "vector_width": vector_width(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "compiler": compiler,
    }
