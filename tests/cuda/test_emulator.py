"""The emulator bites: with a bug planted in the sources, the kernels' own tests fail."""

import shutil
from functools import partial

import pytest
from emulation import emulated
from support import ROWS, sample

from structops._testing.check import compare
from structops._testing.table import rows_of
from structops.runtime.cuda import CudaTarget
from structops.runtime.toolchain import families

BARRIER = "__syncthreads();"
ROOT = CudaTarget("butterfly", "emulated").root
# A row and a batch size at which kernels pass every barrier of the family's files.
TRIALS = {
    "affine": ("index_linear", 9),
    "butterfly": ("butterfly_multiply_tied", 9),
    "interpolation": ("interp_t_matmul", 3),
    "piecewise": ("learned_nonlin", 99),
    "recurrent": ("nn.VarSkipLSTM", 9),
    "spectral": ("inv_sqrtm", 9),
    "vecchia": ("vecchia_conditional", 9),
}
OWN_TRIALS = {"butterfly/hadamard_cuda.cu": ("hadamard_transform", 9, 4096)}
OWN_TRIALS["butterfly/rotation_cuda.cu"] = "nn.HadamardRotation", 600, 4096
EXCHANGE, LAUNCH = "common/cuda/thread_exchange.cuh", "common/cuda/launch.cuh"
USERS = {EXCHANGE: "butterfly"}
BARRIERS = [
    pytest.param(file, occurrence, marks=[pytest.mark.full] * (file != EXCHANGE))
    for file in sorted(path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.cu*"))
    for occurrence in range((ROOT / file).read_text().count(BARRIER))
]


def planted(tmp_path, file, old, new, occurrence=0):
    """A copy of the sources, with one occurrence of `old` replaced."""
    root = shutil.copytree(ROOT, tmp_path / "csrc")
    parts = (root / file).read_text().split(old)
    assert len(parts) > occurrence + 1
    before, after = parts[: occurrence + 1], parts[occurrence + 1 :]
    (root / file).write_text(old.join(before) + new + old.join(after))
    return root


def passes(root=None, family="butterfly", file=None, **settings):
    usual = TRIALS.get(family, (rows_of(family)[0].title, 9))
    title, batch, largest = OWN_TRIALS.get(file, (*usual, 1024))
    with emulated(family, root, most_blocks=2, **settings):
        return compare(ROWS[title], sample(ROWS[title], batch=(batch,), largest=largest)).share <= 1


@pytest.mark.parametrize("family", families())
def test_the_sources_as_they_are_pass(family):
    assert passes(family=family) and passes(family=family, reversed=True)


@pytest.mark.parametrize(("file", "occurrence"), BARRIERS)
def test_each_barrier_is_missed(file, occurrence, tmp_path):
    root, folder = planted(tmp_path, file, BARRIER, ";", occurrence), file.partition("/")[0]
    trial = partial(passes, root, USERS[file] if folder == "common" else folder, file)
    for order in (False, True):
        with pytest.raises(RuntimeError, match="data race in shared memory"):
            trial(reversed=order)
    if file == "spectral/matrix_per_thread_group.cuh":
        return  # unwatched, a column's unwritten place would be a wild address
    if folder == "vecchia":
        return  # its block is one warp, whose shuffles keep the emulated lanes in step
    # The numbers are wrong too.
    assert not all(trial(reversed=order, finds_races=False) for order in (False, True))


def test_a_plain_sum_in_place_of_atomic_add_is_a_race(tmp_path):
    root = planted(
        tmp_path, "common/cuda/reduce.cuh", "atomicAdd(total, value);", "*total += value;"
    )
    for order in (False, True):
        with pytest.raises(RuntimeError, match="data race in global memory"):
            passes(root, reversed=order)
    assert passes(root, finds_races=False)  # which is why comparing numbers is not enough


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (LAUNCH, "config.stream =", "(void)", "not the current stream"),
        (LAUNCH, "= block.shared_bytes;", "= block.shared_bytes / 2;", "past the end"),
        (EXCHANGE, "return __shfl", f"if (threadIdx.x) {BARRIER} return __shfl", "diverge"),
        (
            "common/binding/device.h",
            "torch::stable::accelerator::DeviceGuard",
            "int",
            "no device guard",
        ),
    ],
    ids=["stream", "shared memory", "divergence", "guard"],
)
def test_other_planted_bugs(file, old, new, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        passes(planted(tmp_path, file, old, new))
