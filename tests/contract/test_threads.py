"""Thread counts, repeatable bits, Python threads and DataLoader workers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_agree, each_row, each_row_in, environment, python, sample, threads

import structops
from structops._testing.check import differentiate


@each_row_in(torch.float32, torch.complex128, on=["cpu"])
@pytest.mark.fuzz
@pytest.mark.parametrize(("batch", "largest"), [(1, 8192), (45, 512), (3001, 4)])
def test_any_thread_count_gives_the_answer_and_repeats_its_bits(row, dtype, batch, largest):
    args = sample(row, dtype, batch=(batch,), largest=largest)
    with threads(1):
        expected, grads = differentiate(row.function, args)
    for count in (2, 5):
        with threads(count):
            first, second = (differentiate(row.function, args, grads)[0] for _ in range(2))
        assert_agree(first, expected, 16 * torch.finfo(dtype).eps)
        assert_agree(second, first, 0)


@each_row
@pytest.mark.full_on_emulator
def test_several_python_threads(row):
    def work(seed):
        with structops.backend("native"):
            args = sample(row, batch=(20,), largest=256, seed=seed % 4)
            return differentiate(row.function, args)[0]

    expected = [work(seed) for seed in range(4)]
    with ThreadPoolExecutor(8) as pool:
        for seed, found in enumerate(pool.map(work, range(24))):
            assert_agree(found, expected[seed % 4])


PRELUDE = """
import os, torch
from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops._testing.table import OPERATORS

def draw(index, batch=64, largest=1024):
    source = Source(torch.float64, (batch,), largest, choose=lambda options: options[-1])
    return OPERATORS[index].function, OPERATORS[index].sample(source)

def run(index):
    return differentiate(*draw(index))[0][-1]
"""


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
def test_threads_start_only_when_allowed_and_worthwhile():
    code = f"""{PRELUDE}
def started(threads, **sizes):
    torch.set_num_threads(1)
    # torch's own operators, which these call, start threads at any size.
    others = "matrix_function", "polar", "interpolated_matmul", "nce_loss", "sampled_softmax_loss"
    calls = [draw(i, **sizes) for i, row in enumerate(OPERATORS) if row.name not in others]
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    for call in calls:
        differentiate(*call)
    return len(os.listdir("/proc/self/task")) - before

print(started(1), started(3, batch=2, largest=16), started(3))
"""
    result = python("-c", code, env=environment(STRUCTOPS_BACKEND="native"))
    assert result.stdout.split() == ["0", "0", "2"]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.full)])
def test_dataloader_workers_after_the_parent_has_used_the_kernels(method, tmp_path):
    (tmp_path / "load.py").write_text(f"""{PRELUDE}
if __name__ == "__main__":
    indices = range(len(OPERATORS))
    expected = [run(index) for index in indices]
    options = dict(num_workers=2, multiprocessing_context={method!r}, timeout=300)
    loader = torch.utils.data.DataLoader(indices, batch_size=None, collate_fn=run, **options)
    torch.testing.assert_close(list(loader), expected)
    print("agree")
""")
    result = python(tmp_path / "load.py", env=environment(STRUCTOPS_BACKEND="native"))
    assert result.stdout == "agree\n"
