"""Builds a family's CUDA sources against cuda/emulator, and has CPU tensors run them."""

import ctypes
import hashlib
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from structops.runtime import loader
from structops.runtime.cuda import CudaTarget
from structops.runtime.loader import cache_folders, is_writable, library_name, obtain_library
from structops.runtime.toolchain import Compiler, Target, compile_library, find_compiler

EMULATOR = Path(__file__).parent / "cuda" / "emulator"
FAKED = (
    "create_device_guard",
    "delete_device_guard",
    "get_current_cuda_stream",
    "device_type_cuda",
)

# An H100's limits, but few multiprocessors, so that small inputs already take several trips.
DEFAULTS = {
    "multiprocessors": 3,
    "most_blocks": 2**31 - 1,
    "shared_bytes": 227 << 10,
    "cache_bytes": 50 << 20,
    "reversed": False,
    "finds_races": True,
}
COUNTERS = ("launches", "atomics", "bytes_written", "watch_begin", "watch_end", "watched_reads")


class State(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in (*DEFAULTS, *COUNTERS))

    def watch(self, tensor):
        """Counts the bytes that kernels read from this contiguous tensor, in `watched_reads`."""
        self.watch_begin, self.watch_end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


@dataclass(frozen=True)
class EmulatedTarget(CudaTarget):
    """The variant names the operators' namespace, so that several can be loaded together."""

    variant: str = "emulated"
    variable = "STRUCTOPS_CXXFLAGS"

    def files(self):
        return [*super().files(), *sorted(EMULATOR.iterdir())]

    def flags(self):
        own = ("-DSTRUCTOPS_LIBRARY", "-DSTRUCTOPS_KEY")
        kept = [flag for flag in super().flags() if not flag.startswith(own)]
        return [*kept, f"{own[0]}=structops_{self.variant}", f"{own[1]}=CPU"]

    def _device_flags(self):
        return [
            *("-DSTRUCTOPS_CUDA", "-DUSE_CUDA", "-fno-strict-aliasing", "-Wno-unknown-pragmas"),
            "-fcf-protection=none",  # which would forbid jumps between stacks
            "--param=asan-stack=0",  # AddressSanitizer cannot follow those either
            "-D__assert_fail=emulated_assert_fail",  # glibc's, which would abort
            *(f"-Daoti_torch_{name}=emulated_{name}" for name in FAKED),
        ]


def sanitized():
    return "-fsanitize=address" in os.environ.get("STRUCTOPS_CXXFLAGS", "")


def cache_folder():
    return next(filter(is_writable, cache_folders()))


class EmulatingCompiler(Compiler):
    def compiling(self, target, source):
        *command, _, _ = super().compiling(target, source)
        if source.suffix == ".cu":
            command += ["-x", "c++", "-O1"] + ["-fsanitize=thread"] * (not sanitized())
        command += [f"-fmacro-prefix-map={target.root}=csrc", "-I", EMULATOR, "-c", source]
        if sanitized():
            return command  # its reports need the true line numbers
        # A planted bug changes few of a family's files, and none of the emulator's.
        objects = cache_folder() / re.sub(r"\W+", "_", f"objects of {self.version}")
        objects.mkdir(exist_ok=True)
        return ["bash", EMULATOR.with_name("reuse_object.sh"), objects, *command]


@cache
def library(family, root=None):
    """The namespace of a family's emulated operators, and its emulator's state."""
    variant = "emulated" + (hashlib.sha256(bytes(root)).hexdigest()[:8] if root else "")
    target = EmulatedTarget(family, variant, root or Target(family).root)
    host = find_compiler("g++")  # races.cpp answers the calls that GCC inserts
    compiler = EmulatingCompiler(host.command, host.version)
    folder = root or cache_folder()
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    name = f"{library_name(target, compiler)}{recipe}"
    path = obtain_library(folder, name, lambda private: compile_library(target, compiler, private))
    torch.ops.load_library(path)
    state = State.in_dll(ctypes.CDLL(path), "emulator_state")
    return getattr(torch.ops, f"structops_{variant}"), state


@cache
def kernel_names(family):
    text = "".join(path.read_text() for path in (Target(family).root / family).glob("*binding.*"))
    return re.findall(r'STRUCTOPS_BIND\(\s*\w+,\s*"(\w+)"', text)


@contextmanager
def emulated(family, root=None, **settings):
    """Has CPU tensors run a family's CUDA kernels, built from `root` if given. Yields the state."""
    namespace, state = library(family, root)
    for name, value in (DEFAULTS | dict.fromkeys(COUNTERS, 0) | settings).items():
        assert hasattr(state, name), name
        setattr(state, name, value)
    kernels = {
        (name, "cpu"): loader.callable_from(getattr(namespace, name).default)
        for name in kernel_names(family)
    }
    with mock.patch.dict(loader.loaded_kernels, kernels):
        yield state
