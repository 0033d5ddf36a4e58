"""The interpolation family's benchmarks.

W is cubic interpolation of uniform points: on 1,024 nodes for 4 taps, and on 128 × 128 for 16.
`CSR` is torch's sparse product with the matrix, or its transpose, built beforehand, and with 32-bit
indices. `stock` is linear_operator's `left_interp` or `left_t_interp`. Without GPyTorch, those
cases are left out.
"""

import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing.rows import Source
from structops.interpolation.cubic import stencil


def _grid_and_points(taps: int, rows: int, device: str) -> tuple[list[Tensor], Tensor]:
    sizes = [1024] if taps == 4 else [128, 128]
    points = torch.special.ndtr(Source(device=device).randn(rows, len(sizes)))
    return [torch.linspace(0, 1, size, device=device) for size in sizes], points


def _csr(indices: Tensor, values: Tensor, size: int, transposed: bool) -> Tensor:
    rows = torch.arange(len(indices), device=indices.device).repeat_interleave(indices.shape[1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        W = torch.sparse_coo_tensor(
            torch.stack([rows, indices.flatten()]), values.flatten(), (len(indices), size)
        )
        W = (W.T if transposed else W).coalesce().to_sparse_csr()
        return torch.sparse_csr_tensor(
            W.crow_indices().int(), W.col_indices().int(), W.values(), W.shape
        )


def _products(
    mode: str, device: str, transposed: bool, taps: int, rows: int, peer: str
) -> Contenders:
    grids, points = _grid_and_points(taps, rows, device)
    (indices, values), size = (
        structops.cubic_interpolation(grids, points),
        len(grids[0]) ** len(grids),
    )
    rhs = Source(seed=1, device=device).randn(rows if transposed else size, 11)
    ours: Any = structops.interp_t_matmul if transposed else structops.interp_matmul
    args = (indices, values, rhs, size)[: 3 + transposed]
    contenders = {"structops": work(mode, ours, *args)}
    if peer == "CSR":
        contenders[peer] = partial(torch.matmul, _csr(indices, values, size, transposed), rhs)
    if peer == "stock":
        from linear_operator.utils.interpolation import left_interp, left_t_interp

        stock = partial(left_t_interp if transposed else left_interp)
        stock.__wrapped__ = ours  # type: ignore[attr-defined]  # it takes no meta tensors
        contenders[peer] = work(mode, stock, *args)
    return contenders


def _cubic(device: str, taps: int, rows: int) -> Contenders:
    grids, points = _grid_and_points(taps, rows, device)
    nodes, sizes = torch.cat(grids), [len(grid) for grid in grids]
    return {
        "structops": lambda: structops.cubic_interpolation(grids, points)[1],
        "derivation": lambda: stencil(points, nodes, sizes)[1],
    }


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    found, case = [], partial(Case, device=device)
    peers = {FORWARD: "CSR"} | ({TRAINING: "stock"} if find_spec("gpytorch") else {})
    for mode, peer in peers.items():
        table = f"Interpolation, 100,000 rows by 11 columns, {mode}"
        for name, taps in [("W", 4), ("Wᵀ", 4), ("W", 16), ("Wᵀ", 16)]:
            make = partial(_products, mode, device, name != "W", taps, 100_000, peer)
            found.append(case(table, f"{name}, {taps} taps", make, (peer,), device == "cpu"))
    for rows in (100_000, 1_000_000):
        table, held = "Interpolation, growth and memory", rows * (12 * 16 + 4 * 11)
        for name in ("W", "Wᵀ"):
            make = partial(_products, TRAINING, device, name != "W", 16, rows, "")
            found.append(case(table, f"{name}, {rows:,} rows", make, input_bytes=held))
        for taps in (4, 16):
            label, make = f"{rows:,} points, {taps} taps", partial(_cubic, device, taps, rows)
            found.append(case("cubic_interpolation", label, make, ("derivation",)))
    return found
