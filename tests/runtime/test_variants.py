"""The kernels at other vector widths, with another compiler, and under sanitizers."""

import os
import shutil
import subprocess

import pytest
from support import ROOT, environment, python

from structops.runtime.toolchain import Target, families, find_compiler, vector_width

WIDTHS = {
    "portable": {"ATEN_CPU_CAPABILITY": "default"},
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2"},
    # AVX-512's lanes and shuffles, in whatever instructions this machine has.
    "64 bytes": {"STRUCTOPS_CXXFLAGS": "-DSTRUCTOPS_VECTOR_BYTES=64"},
}


# The instruction that does a family's work, its scalar twin, how often it must appear, and how many
# twins there may be for each. Power iteration's long rows end in scalars. So do products with one
# column, and part of the work on a cubic's weights.
NEON_WORK = {
    "affine": ("fmla", "fmadd", 100, 1 / 8),
    "butterfly": ("fmla", "fmadd", 100, 1 / 20),
    "piecewise": ("fdiv", "fdiv", 20, 1 / 20),
    "recurrent": ("fmla", "fmadd", 100, 1 / 20),
    "spectral": ("fmla", "fmadd", 100, 1 / 8),
    "vecchia": ("fmla", "fmadd", 50, 1 / 20),
    "interpolation": ("fmla", "fmadd", 300, 1.2),
}
QUICK = {"portable": "piecewise", "avx2": "butterfly", "64 bytes": "butterfly"}  # for CI
WIDE = "-m", "fuzz", "-k", "not emulated"


def other_width(name):
    same = name == vector_width() or (name, vector_width()) == ("64 bytes", "avx512")
    if same or (name == "avx2" and vector_width() == "portable"):
        pytest.skip(f"this machine's own width is {vector_width()}")
    return WIDTHS[name]


def run_tests(*selection, **settings):
    options = "-q", "-x", "-p", "no:cacheprovider", "--capture=sys"
    result = python("-m", "pytest", *options, *selection, env=environment(**settings), cwd=ROOT)
    assert " passed" in result.stdout


@pytest.mark.parametrize(
    ("width", "family"),
    [
        pytest.param(width, name, marks=[pytest.mark.full] * (name != QUICK.get(width)))
        for width in WIDTHS
        for name in families()
    ],
)
def test_check_passes_at_other_widths(width, family):
    env = environment(STRUCTOPS_BACKEND="native", **other_width(width))
    assert "All operators agree" in python("-m", "structops", "check", family, env=env).stdout


@pytest.mark.full
@pytest.mark.parametrize("width", WIDTHS)
def test_the_wide_tests_pass_at_other_widths(width):
    run_tests(*WIDE, **other_width(width))


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang():
    run_tests(*WIDE, CXX="clang++")


@pytest.mark.full
@pytest.mark.parametrize(
    "kernels", ["not emulated", "emulated and not reverse"], ids=["cpu", "cuda"]
)
def test_under_address_and_undefined_behaviour_sanitizers(kernels):
    # The C++ library is preloaded too, or ASan cannot intercept exceptions.
    libraries = [
        subprocess.check_output(
            [*find_compiler().command, f"-print-file-name={name}"], text=True
        ).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not libraries[0].startswith("/"):
        pytest.skip("the compiler has no libasan")
    examples = 200 if kernels == "not emulated" else 20
    settings = {
        "STRUCTOPS_CXXFLAGS": "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
        "HYPOTHESIS_EXAMPLES": os.environ.get("HYPOTHESIS_EXAMPLES", examples),
    }
    run_tests("-m", "fuzz", "-k", kernels, "--numprocesses=2", "--dist=worksteal", **settings)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs an ARM cross-compiler")
@pytest.mark.parametrize("family", families())
def test_the_portable_path_is_vector_code_on_arm(family):
    target, assembly = Target(family, "portable"), ""
    for path in target.files():
        if path.suffix == ".cpp" and path.name != "binding.cpp":
            command = [
                "aarch64-linux-gnu-g++",
                *target.flags(),
                "-I",
                target.root,
                "-S",
                "-o-",
                path,
            ]
            assembly += subprocess.check_output(command, text=True)
    instruction, scalar_twin, least, share = NEON_WORK.get(family, ("fmul", "fmul", 0, 1))
    vector, scalar = assembly.count(f"\t{instruction}\tv"), assembly.count(f"\t{scalar_twin}\ts")
    assert vector > least and scalar < vector * share
