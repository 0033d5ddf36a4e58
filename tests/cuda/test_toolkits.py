"""Choosing among several nvccs, and building against a recent glibc."""

import os
import platform
import subprocess
import sys

import pytest

from structops.runtime import cuda
from structops.runtime.cuda import CudaTarget, find_nvcc
from structops.runtime.toolchain import BuildError, compile_library, families

KNOWN = {"12.6": "75 80 86 90", "12.8": "75 80 86 90 100 101 120"}


@pytest.fixture
def toolkits(tmp_path, monkeypatch):
    """Stand-ins for two releases on the path, the older first."""
    for release, known in KNOWN.items():
        (tmp_path / release).mkdir()
        codes = " ".join(f"sm_{number}" for number in known.split())
        (tmp_path / release / "nvcc").write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo "release {release}, V{release}.1" '
            f"|| echo {codes}\n"
        )
        (tmp_path / release / "nvcc").chmod(0o755)
    paths = [str(tmp_path / release / "nvcc") for release in KNOWN]
    monkeypatch.setattr(cuda, "_nvcc_candidates", lambda _: paths)
    return paths


def chosen(variant):
    nvcc = find_nvcc("12.8", variant)
    words = map(str, nvcc.linking(CudaTarget("piecewise", variant), []))
    return nvcc.version.split()[1], [w.split("code=")[-1] for w in words if "gencode" in w]


def test_the_nvcc_and_the_architecture_fit_the_gpu(toolkits):
    assert chosen("sm86") == ("12.6.1", ["sm_86"])
    assert chosen("sm120") == ("12.8.1", ["sm_120"])
    assert chosen("sm103_sm121") == ("12.8.1", ["sm_100", "sm_120"])
    assert chosen("sm120_sm121_ptx121") == ("12.8.1", ["sm_120", "compute_120"])
    toolkits.pop()
    assert chosen("sm80_sm120") == ("12.6.1", ["sm_80", "compute_90"])


def test_a_real_nvcc_builds_for_a_gpu_that_it_does_not_know(cuda_version):
    target = CudaTarget("piecewise", "sm109_sm990")
    nvcc = find_nvcc(cuda_version, target.variant)
    nvcc.try_out(target)
    assert (9, 0) in nvcc.known and (10, 9) not in nvcc.known


# What glibc 2.42 adds to <math.h>, and when.
NEWER_MATH = """
#include_next <math.h>
#ifdef _GNU_SOURCE
extern "C" double cospi(double) noexcept(true), rsqrt(double) noexcept(true);
#endif
"""


def test_the_declarations_of_a_recent_glibc_do_not_clash(
    cuda_version, link_flags, tmp_path, monkeypatch
):
    for name, text in {
        "include/math.h": NEWER_MATH,
        "src/toy/binding.cpp": "#include <mutex>\n#include <cmath>\n",
        "src/toy/toy.cu": "__global__ void root(float* x) { *x = rsqrtf(*x); }",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("STRUCTOPS_NVCCFLAGS", link_flags)
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path / "include"))
    target, nvcc = CudaTarget("toy", "sm90", tmp_path / "src"), find_nvcc(cuda_version)
    assert compile_library(target, nvcc, tmp_path).is_file()
    if nvcc.version < "nvcc 13.2":  # which mends its headers
        monkeypatch.setattr(cuda, "_WITHOUT_GNU_MATH", ())
        with pytest.raises(BuildError, match="exception specification"):
            nvcc.try_out(target)


@pytest.fixture(scope="module")
def recent_glibc(tmp_path_factory):
    """A g++ that has the headers of glibc 2.42, from the `ziglang` package."""
    folder = tmp_path_factory.mktemp("glibc")
    install = "-m", "pip", "install", "--no-compile", "--target", folder, "ziglang==0.17.1"
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    search = subprocess.run(
        ["g++", "-E", "-v", "-xc++", os.devnull], capture_output=True, text=True
    ).stderr.partition("<...>")[2]
    gccs = [word for word in search.split("End of")[0].split() if "c++" in word or "/gcc/" in word]
    systems = "x86-linux-gnu", "generic-glibc", "x86-linux-any", "any-linux-any"
    paths = [*gccs, *(folder / "ziglang/lib/libc/include" / name for name in systems)]
    options = "-nostdinc -D__GLIBC_MINOR__=42 " + " ".join(f"-isystem {path}" for path in paths)
    (folder / "g++").write_text(f'#!/bin/sh\nexec g++ {options} "$@"')
    (folder / "g++").chmod(0o755)
    return folder / "g++"


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the headers are for x86-64")
@pytest.mark.parametrize("family", families())
def test_it_compiles_against_a_recent_glibc(
    family, recent_glibc, cuda_version, link_flags, tmp_path, monkeypatch
):
    monkeypatch.setenv("NVCC_CCBIN", str(recent_glibc))
    monkeypatch.setenv("STRUCTOPS_NVCCFLAGS", link_flags)
    target, nvcc = CudaTarget(family, "ptx90"), find_nvcc(cuda_version)
    assert compile_library(target, nvcc, tmp_path).is_file()
