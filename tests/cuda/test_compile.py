"""Every family's CUDA library, through nvcc, with warnings and register spills as errors."""

import pytest
from support import python

from structops.runtime.cuda import CudaTarget, find_nvcc
from structops.runtime.toolchain import BuildError, compile_library, families

STRICT = (
    "-Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror "
    "-Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"
)


@pytest.fixture
def build(cuda_version, link_flags, monkeypatch, tmp_path):
    monkeypatch.setenv("STRUCTOPS_NVCCFLAGS", f"{STRICT} {link_flags}")
    return lambda target: compile_library(target, find_nvcc(cuda_version), tmp_path)


@pytest.mark.parametrize("family", families())
@pytest.mark.parametrize("architecture", [pytest.param("sm80", marks=pytest.mark.full), "sm90"])
def test_it_compiles_cleanly_and_loads(family, architecture, build):
    code = f"""
import torch
from structops._testing.table import rows_of
torch.ops.load_library({str(build(CudaTarget(family, architecture)))!r})
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
names = [name for row in rows_of({family!r}) for name in row.kernels]
print(all(has_kernel(f"structops_cuda::{{name}}", "CUDA") for name in names))
"""
    assert python("-c", code).stdout == "True\n"


@pytest.mark.full
@pytest.mark.parametrize("family", families())
@pytest.mark.parametrize("architecture", ["sm75", "sm86_ptx86", "sm100", "sm120"])
def test_it_compiles_for_other_gpus(family, architecture, build, link_flags, monkeypatch):
    monkeypatch.setenv("STRUCTOPS_NVCCFLAGS", f"-Werror all-warnings {link_flags}")
    assert build(CudaTarget(family, architecture)).stat().st_size > 100_000


SPILLS = """
__global__ void __launch_bounds__(1024) greedy(volatile float* data) {
  float kept[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) kept[i] = data[threadIdx.x + 1024 * i];
#pragma unroll
  for (int i = 0; i < 100; ++i) data[threadIdx.x + 1024 * i] = kept[99 - i];
}
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [(SPILLS, "spill"), ("__global__ void idle() { int unused; }", "never referenced")],
    ids=["a spill", "a warning"],
)
def test_the_flags_bite(source, message, build, tmp_path):
    (tmp_path / "sources/toy").mkdir(parents=True)
    (tmp_path / "sources/toy/toy.cu").write_text(source)
    with pytest.raises(BuildError, match=message):
        build(CudaTarget("toy", "sm90", tmp_path / "sources"))
