"""W, its transpose, and W K Wᵀ: broadcasting, vectors, indices, and every path of the kernels."""

import pytest
import torch
from emulation import emulated
from layouts import LAYOUTS
from support import ROWS, assert_agree, deterministic, environment, needs_gpu, python, threads
from torch.utils._python_dispatch import TorchDispatchMode

import structops
from structops import interp_matmul, interp_t_matmul
from structops._testing.check import compare, differentiate
from structops._testing.interpolation import sparse
from structops._testing.rows import Source

GATHER, SCATTER, BOTH = (ROWS[f"interp{name}_matmul"] for name in ("", "_t", "olated"))


def arguments(rows, taps, size, columns, **options):
    source = Source(**{"dtype": torch.float64, "batch": ()} | options)
    W, batch = sparse(source, rows, taps, size), source.batch
    on_grid, on_rows = source.randn(*batch, size, columns), source.randn(*batch, rows, columns)
    return (GATHER, (*W, on_grid)), (SCATTER, (*W, on_rows, size))


def check(row, args):
    found, grads = differentiate(row.function, args)
    assert_agree(found, differentiate(row.oracle, args, grads)[0])


@pytest.mark.parametrize(("batch", "rhs"), [((), (9, 4)), ((5,), (5, 9, 4)), ((5,), (1, 9, 4))])
def test_the_worked_example(batch, rhs, device):
    def repeated(rows, dtype):
        return torch.tensor(rows, dtype=dtype, device=device).repeat(*batch, 3, 1)

    left = (
        repeated([[2, 3], [3, 4], [4, 5]], torch.long),
        repeated([[1, 2], [0.5, 1], [1, 3]], torch.float64),
    )
    right = (
        repeated([[0, 1], [1, 2], [2, 3]], torch.long),
        repeated([[1, 2], [2, 0.5], [1, 3]], torch.float64),
    )
    source = Source(torch.float64, device=device)
    check(BOTH, (source.randn(*batch, 6, 6), *left, *right, source.randn(*rhs)))


@pytest.mark.parametrize(
    "batches",
    [((), (), (3,)), ((3,), (3,), ()), ((), (3,), (2, 1)), ((2, 1), (1, 3), (3,))],
    ids=str,
)
def test_every_batch_dimension_broadcasts(batches, device):
    drawn = [arguments(7, 3, 5, 2, batch=batch, device=device) for batch in batches]
    for k, row in enumerate((GATHER, SCATTER)):
        check(row, (*(drawn[i][k][1][i] for i in range(3)), *[5] * k))


def test_a_vector_is_one_column(device):
    (_, (i, v, x)), (_, (_, _, y, size)) = arguments(7, 3, 5, 1, batch=(2,), device=device)
    x, y, base = x[0, :, 0], y[0, :, 0], x @ x.mT
    check(GATHER, (i, v, x))
    check(SCATTER, (i, v, y, size))
    check(BOTH, (base, i, v, i, v, y))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 2), (4, 0, 3, 2), (4, 2, 3, 0)], ids=str)
def test_empty_rows_taps_and_columns(sizes):
    rows, taps, size, columns = sizes
    indices, values = torch.zeros(rows, taps, dtype=torch.long), torch.ones(rows, taps)
    found, _ = differentiate(interp_t_matmul, (indices, values, torch.ones(rows, columns), size))
    assert [y.shape for y in found] == [(size, columns), (rows, taps), (rows, columns)]
    assert not any(y.any() for y in found)
    assert interp_matmul(indices, values, torch.ones(size, columns)).shape == (rows, columns)


@pytest.mark.parametrize("size", [2**32 + 1, 2**64])
def test_a_size_past_the_limit(size, each_backend):
    with pytest.raises(ValueError, match=f"^size must be at most {2**32}, got {size}"):
        interp_t_matmul(torch.tensor([[0]]), torch.ones(1, 1), torch.ones(1, 1), size)


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_does_not_reach_the_backward(batch, compiled):
    base, *rest = BOTH.sample(Source(batch=(3,), choose=lambda options: options[-1]))
    args, function = (base if batch else base[0], *rest), BOTH.function
    expected, grads = differentiate(function, args)
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        assert_agree(differentiate(function, args, grads)[0], expected, 1e-6)


def test_indices_may_have_any_layout(device):
    for row, (indices, *rest) in arguments(6, 3, 5, 2, batch=(2, 3), device=device):
        for layout in LAYOUTS.values():
            check(row, (layout(indices), *rest))


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_index_raises_in_any_thread_and_under_vmap(index, each_backend):
    for row, (indices, values, *rest) in arguments(50_000, 4, 5, 2):
        indices[-1, -1] = index
        with threads(3), pytest.raises(IndexError, match=f"^indices .* below 5, got {index}"):
            row.function(indices, values, *rest)
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            torch.func.vmap(row.function, (None, 0, *[None] * len(rest)))(
                indices, values[None], *rest
            )


@needs_gpu
def test_a_bad_index_is_an_assert_on_a_gpu():
    code = """
import torch, structops
ones = torch.ones(2, 2, device="cuda")
print(structops.interp_matmul(-ones.long(), ones, ones).cpu())
"""
    result = python("-c", code, env=environment("cuda", STRUCTOPS_BACKEND="native"), status=1)
    assert "indices_are_within_the_grid" in result.stdout + result.stderr


def test_the_derivation_makes_nothing_of_rows_by_taps_by_columns():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(x.numel() for x in (result if isinstance(result, list) else [result]))
            return result

    (_, (i, v, x)), (_, (_, _, y, size)) = arguments(100, 8, 20, 8)
    products = structops.interpolation.products
    with Watch():
        products.gather_backward(y, i, v, x, needs=(False, True, True))
        products.scatter_backward(x, i, v, y, size, needs=(False, True, True))
    assert max(sizes) == 100 * 8


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_number_of_columns(dtype):
    for columns in [*range(1, 35), 47, 48, 49, 63, 64, 65, 100, 129]:
        for row, args in arguments(131, 5, 9, columns, dtype=dtype, seed=columns):
            assert compare(row, args, dense=True).share <= 1, columns


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("columns", [9, 11, 12])
def test_taps_on_neighbouring_nodes(columns, dtype):
    for row, (first, *rest) in arguments(131, 9, 13, columns, dtype=torch.float32):
        indices = ((first[:, :1] + torch.arange(9)) % 13).to(dtype)
        assert compare(row, (indices, *rest), dense=True).share <= 1
        for start in (-1, 10, torch.iinfo(dtype).max):  # a run that leaves the grid, or wraps
            indices[-1, :4] = start + torch.arange(4, dtype=dtype)
            with pytest.raises(IndexError, match=r"^indices .* below 13"):
                row.function(indices, *rest)


@pytest.mark.fuzz
@pytest.mark.parametrize(("batch", "size"), [((), 7), ((2,), 7), ((7,), 7), ((), 20_000)], ids=str)
def test_threads_share_out_rows_or_matrices(batch, size):
    for row, args in arguments(9001, 4, size, 11, batch=batch):
        with threads(3):
            assert compare(row, args).share <= 1


@pytest.mark.fuzz
@pytest.mark.parametrize("order", ["emulated", "emulated in reverse"])
@pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "deterministic"])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (33, 3, 50, 11), (700, 4, 3, 2)], ids=str)
def test_one_copy_or_many(sizes, ordered, order):
    with emulated("interpolation", reversed="reverse" in order, most_blocks=2) as state:
        for row, args in arguments(*sizes, batch=(3,)):
            with deterministic(ordered):
                check(row, args)
    assert (state.atomics == 0) == ordered


@pytest.mark.huge
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_offsets_past_2_to_the_31(where):
    size, columns = 2**21 + 5, 2**10
    indices = torch.tensor([[0, size - 1], [size - 1, size - 2]], device=where)
    values, y = torch.tensor([[1.0, 2], [3, 4]], device=where), torch.ones(2, columns, device=where)
    grid = interp_t_matmul(indices, values, y, size)
    assert grid[-2:, -1].tolist() == [4, 5] and grid[0, 0] == 1 and not grid[1:-2].any()
    assert interp_matmul(indices, values, grid)[:, -1].tolist() == [11, 31]
