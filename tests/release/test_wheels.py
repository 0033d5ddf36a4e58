"""The platform wheels that `make dist` has built, in fresh environments that have no compiler."""

import shutil
import zipfile
from collections import Counter

import pytest
from support import ROOT, environment, python

from structops.runtime.cuda import runs_on
from structops.runtime.toolchain import WIDTHS, families

pytestmark = pytest.mark.dist
TOOLS = ROOT / ".wheel-env"
LOAD_CUDA = """
import torch
from structops._testing.table import OPERATORS
from structops.runtime.loader import load
if torch.version.cuda:
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_capability = lambda _: (8, 9)
    for row in OPERATORS:
        load(row.family, "cuda")
        for name in row.kernels:
            kernel = getattr(torch.ops.structops_cuda, name).default
            assert kernel.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)
"""


def wheel(machine):
    [found] = (ROOT / "dist").glob(f"*-py3-none-manylinux_2_28_{machine}.whl")
    return found


def libraries(path):
    with zipfile.ZipFile(path) as archive:
        names = [name.rpartition("/")[2] for name in archive.namelist() if name.endswith(".so")]
    return [name.split("-")[:2] for name in names]


def bare(folder, **changes):
    """An environment in which only a prebuilt kernel can run."""
    unset = dict.fromkeys(["PYTHONPATH", "CXX", "STRUCTOPS_PREBUILT_DIR", "STRUCTOPS_CXXFLAGS"])
    unset["PYTHONDONTWRITEBYTECODE"] = None  # as pip has compiled nothing
    settings = {"PATH": folder / "nothing", "STRUCTOPS_CACHE_DIR": folder / "cache"}
    return environment(STRUCTOPS_BACKEND="native", **unset | settings | changes)


def test_each_has_every_family():
    variants = Counter(variant for _, variant in libraries(wheel("x86_64")))
    [gpus] = variants.keys() - WIDTHS.keys()
    assert variants == dict.fromkeys([*WIDTHS, gpus], len(families()))
    assert all(runs_on(gpus, gpu) for gpu in [(7, 5), (8, 9), (9, 0), (10, 3), (12, 1), (13, 0)])
    assert sorted(libraries(wheel("aarch64"))) == [[name, "portable"] for name in families()]
    assert not libraries(*(ROOT / "dist").glob("*-any.whl"))


@pytest.mark.parametrize("torch", ["torch==2.11.*", "torch==2.13.*", "torch"])
def test_one_wheel_serves_every_torch(torch, tmp_path):
    python("-m", "venv", venv := tmp_path / "venv")
    options = {"executable": venv / "bin/python", "cwd": tmp_path}
    install = "-m", "pip", "install", "--no-compile", torch, wheel("x86_64")
    python(*install, env=environment(PYTHONPATH=None), **options)
    for capability, quick in [(None, []), ("avx2", ["--quick"]), ("default", ["--quick"])]:
        env = bare(tmp_path, ATEN_CPU_CAPABILITY=capability)
        checked = python("-m", "structops", "check", *quick, env=env, **options)
        assert "All operators agree" in checked.stdout and " derivation " not in checked.stdout
    env = bare(tmp_path)
    assert "FIX" not in python("-m", "structops", "doctor", env=env, **options).stdout
    timed = python("-m", "structops", "bench", "affine", "--quick", env=env, **options)
    assert "affine_grid" in timed.stdout
    python("-c", LOAD_CUDA, env=env, **options)
    assert not list(tmp_path.glob("cache/*.so"))
    shutil.rmtree(venv)


def test_the_aarch64_wheel_passes_under_qemu(tmp_path):
    site, tags = tmp_path / "site", ["2014", *(f"_2_{minor}" for minor in range(17, 29))]
    options = [f"--platform=manylinux{tag}_aarch64" for tag in tags]
    options += ["--python-version=3.11", "--only-binary=:all:", "--no-compile", f"--target={site}"]
    python("-m", "pip", "install", *options, "torch==2.11.*", wheel("aarch64"))
    qemu = [TOOLS / "gcc/bin/qemu-execve-aarch64", "-cpu", "neoverse-n1"]
    qemu += ["-L", TOOLS / "gcc/aarch64-conda-linux-gnu/sysroot"]
    run = {"executable": TOOLS / "arm/bin/python", "prefix": qemu, "cwd": tmp_path}
    env = bare(tmp_path, PYTHONPATH=site, OMP_NUM_THREADS=1)
    checked = python("-m", "structops", "check", "--quick", env=env, **run)
    assert "All operators agree" in checked.stdout and " derivation " not in checked.stdout
    shutil.rmtree(site)
