"""Finding, building and loading a CUDA library: a toy family, the real nvcc, and pretended GPUs."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from structops._cli import commands, doctor
from structops._cli.main import main
from structops.runtime import loader
from structops.runtime.backends import Kernels
from structops.runtime.cuda import CudaTarget, architectures, find_nvcc
from structops.runtime.toolchain import BuildError

A100, A40, H100 = (8, 0), (8, 6), (9, 0)


@pytest.fixture
def gpus(monkeypatch):
    """The compute capabilities of the GPUs that torch sees, as a list to change."""
    present = [H100]
    pretended = {
        "is_available": lambda: bool(present),
        "device_count": lambda: len(present),
        "get_device_capability": lambda i: present[i if isinstance(i, int) else 0],
        "get_device_name": lambda index=0: "A pretended GPU",
        "get_arch_list": lambda: ["sm_75", "sm_90", "compute_120"],
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return present


@pytest.fixture
def home(gpus, tmp_path, monkeypatch):
    """A folder, awkwardly named, with the toy family's sources and an empty cache."""
    home = tmp_path / "my $project's: a, b"
    (home / "csrc/toy").mkdir(parents=True)
    (home / "csrc/toy/binding.cpp").write_text("int answer() { return 42; }")
    (home / "csrc/toy/toy.cu").write_text("__global__ void fill(float* x) { *x = 1; }")
    (home / "csrc/toy/toy_cpu.cpp").write_text("#error not for CUDA")
    monkeypatch.setenv("STRUCTOPS_CACHE_DIR", str(home / "cache"))
    monkeypatch.setenv("STRUCTOPS_PREBUILT_DIR", str(home / "prebuilt"))
    for module in (loader, doctor):
        monkeypatch.setattr(module, "CudaTarget", partial(CudaTarget, root=home / "csrc"))
    for module in (commands, doctor):
        monkeypatch.setattr(module, "families", lambda: ["toy"])
    monkeypatch.setattr(loader, "_failures", {})
    monkeypatch.setattr(torch.ops, "loaded_libraries", set())
    monkeypatch.setattr(loader, "_warned", set())
    return home


@pytest.fixture
def nvcc(cuda_version, link_flags, home, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setenv("STRUCTOPS_NVCCFLAGS", link_flags)


def locate():
    return loader.locate(loader.target_for("toy", "cuda"))


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def one_warning():
    """What two calls on a CUDA tensor warn of, having chosen the derivation."""
    tensor = SimpleNamespace(is_cpu=False, is_cuda=True, device=torch.device("cuda", 0))
    rules = SimpleNamespace(tensors=(0,), has_kernel=None)
    native = partial(Kernels("toy_fill", "toy", rules, 1, 1).native, "toy_fill", [tensor])
    with pytest.warns(RuntimeWarning, match="no native toy kernels for CUDA") as warned:
        assert native("auto") is None and native("auto") is None and native("torch") is None
    [warning] = warned
    with pytest.raises(BuildError) as raised:
        native("native")
    assert str(raised.value) in str(warning.message)
    return str(warning.message)


def test_the_architectures_are_those_present_unless_listed(gpus, monkeypatch):
    gpus[:] = [H100, A100, H100, (6, 1)]  # torch itself cannot use the last
    assert architectures() == "sm80_sm90"
    for text, variant in [
        ("native", "sm80_sm90"),
        ("8.6 9.0a;10.0+PTX", "sm86_sm90a_sm100_ptx100"),
    ]:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
        assert architectures() == variant
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    with pytest.raises(BuildError, match=r"^TORCH_CUDA_ARCH_LIST must .* got 'sm_90'"):
        architectures()


def test_it_is_built_once_and_again_for_a_new_source_or_gpu(nvcc, home, gpus, capsys):
    with ThreadPoolExecutor(4) as pool:
        [first] = set(pool.map(lambda _: locate(), range(4)))
    assert capsys.readouterr().err.count("building the toy kernels (sm90)") == 1
    assert first.parent == home / "cache" and loader.load("toy", "cuda")
    (home / "csrc/toy/toy_cpu.cpp").write_text("#error still not for CUDA")
    assert locate() == first and capsys.readouterr().err == ""
    (home / "csrc/toy/helper.cuh").write_text("// new")
    second = locate()
    gpus.append(A100)
    assert second != first and locate().name.startswith("toy-sm80_sm90-")


def test_a_prebuilt_library_serves_the_gpus_that_it_covers(nvcc, home, gpus, monkeypatch, capsys):
    gpus.clear()
    assert main(["build", "--device", "cuda"]) == 1
    assert "Name yours in TORCH_CUDA_ARCH_LIST" in capsys.readouterr().err
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    assert main(["build", "--device", "cuda"]) == 0
    [library] = (home / "prebuilt").glob("*.so")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setenv("CUDA_HOME", str(home))  # where there is no nvcc
    gpus[:] = [A40, H100]
    assert locate() == library
    findings = {finding.topic: finding for finding in doctor.examine()}
    assert findings["toy, CUDA"].text.startswith("prebuilt") and not findings["nvcc"].problem
    gpus[:] = [(12, 0)]
    with pytest.raises(BuildError, match="nvcc was not found"):
        locate()


def test_without_nvcc(home, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]==13.0.*'" in one_warning()
    assert main(["doctor"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "nvcc FIX nvcc was not found" in report and "1 × A pretended GPU" in report


def test_an_nvcc_that_does_not_match_torch(home, tmp_path, monkeypatch):
    script(tmp_path / "bin/nvcc", "echo 'Cuda compilation tools, release 11.8, V11.8.89'")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    message = one_warning()
    assert "is from CUDA 11.8.89, but torch was built with CUDA 13.0" in message
    assert "install the CUDA 13 toolkit" in message


def test_a_matching_nvcc_further_down_the_path_is_taken(cuda_version, tmp_path, monkeypatch):
    real = find_nvcc(cuda_version).command[0]
    script(tmp_path / "bin/nvcc", "echo 'Cuda compilation tools, release 11.8, V11.8.89'")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    folders = tmp_path / "bin", real.removesuffix("nvcc"), os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    assert find_nvcc(cuda_version).command[0] == real


def test_a_host_compiler_that_nvcc_refuses(nvcc, tmp_path, monkeypatch):
    gcc = shutil.which("g++")
    monkeypatch.setenv("CXX", script(tmp_path / "g++", f'exec {gcc} -U__GNUC__ -D__GNUC__=99 "$@"'))
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    message = one_warning()
    assert "unsupported GNU version" in message and "set NVCC_CCBIN" in message
    assert any(f.topic == "nvcc" and f.problem for f in doctor.examine())
    monkeypatch.setenv("NVCC_CCBIN", gcc)
    assert locate().is_file()


def test_an_arch_list_without_the_gpu_that_is_present(home, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert "Add 9.0 to it" in one_warning()


def test_a_torch_that_is_not_for_nvidia(home, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)  # as with ROCm, whose tensors are `is_cuda`
    assert "not built for NVIDIA GPUs" in one_warning()
