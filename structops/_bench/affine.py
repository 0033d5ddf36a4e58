"""The affine family's benchmarks.

`gather` is `index_select` and then `baddbmm`. `sampled_addmm` takes the picks as a CSR matrix,
which is built beforehand. That cannot hold a word twice in a row, so each row's words are distinct,
and uniform.
"""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._bench.warp import warp_cases
from structops._testing.rows import Source


def _products(mode: str, device: str, count: int, m: int, k: int, n: int) -> Contenders:
    randn = Source(device=device).randn
    args = randn(count, m, n), randn(count, m, k), randn(count, k, n)
    return {
        "structops": work(mode, structops.baddbmm, *args),
        "torch": work(mode, torch.baddbmm, *args),
    }


def _grids(mode: str, device: str, count: int, *sizes: int) -> Contenders:
    theta = Source(device=device).randn(count, len(sizes), len(sizes) + 1)
    args = theta, (count, 1, *sizes), False
    return {
        "structops": work(mode, structops.affine_grid, *args),
        "torch": work(mode, F.affine_grid, *args),
        "clone": structops.affine_grid(*args).clone,
    }


def _by_gathering(x: Tensor, W: Tensor, b: Tensor, j: Tensor) -> Tensor:
    rows, biases = (table.index_select(0, j.flatten()) for table in (W, b))
    return torch.baddbmm(biases.view(*j.shape, 1), rows.view(*j.shape, -1), x[..., None])[..., 0]


def _scores(device: str, N: int, K: int, E: int, V: int, peers: bool) -> Contenders:
    randn, generator = Source(device=device).randn, torch.Generator().manual_seed(0)
    j = torch.randint(V - K + 1, (N, K), generator=generator).sort()[0] + torch.arange(K)
    args = randn(N, E), randn(V, E, scale=E**-0.5), randn(V), j.to(device)
    contenders = {"structops": work(TRAINING, structops.index_linear, *args)}
    if not peers:
        return contenders
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        starts, zeros = torch.arange(N + 1) * K, torch.zeros(N * K)
        pattern = torch.sparse_csr_tensor(starts, j.flatten(), zeros, (N, V)).to(device)

    def sampled(x: Tensor, W: Tensor, b: Tensor, j: Tensor) -> Any:
        dots = torch.sparse.sampled_addmm(pattern, x, W.T, beta=0).values()
        return (dots + b.index_select(0, j.flatten())).view(j.shape)

    sampled.__wrapped__ = structops.index_linear  # type: ignore[attr-defined]  # for meta tensors
    others = {"gather": _by_gathering, "sampled_addmm": sampled}
    return contenders | {name: work(TRAINING, peer, *args) for name, peer in others.items()}


def _deterministic_scores(device: str, V: int) -> Contenders:
    [step] = _scores(device, 2048, 101, 256, V, False).values()

    def run(choice: str) -> Any:
        torch.use_deterministic_algorithms(True)
        try:
            with structops.backend(choice):
                return step()
        finally:
            torch.use_deterministic_algorithms(False)

    return {"structops": partial(run, "native"), "derivation": partial(run, "torch")}


def _negatives(device: str, N: int, k: int, E: int, V: int) -> Contenders:
    """`plain` is given its draws, and shares them too."""
    counts, x = 1 / torch.arange(1.0, V + 1), Source(device=device).randn(N, E).requires_grad_()
    target, noise = torch.multinomial(counts, N + k, replacement=True).to(device).split([N, k])
    options: Any = {"num_samples": k, "loss": "sampled_softmax", "device": device}
    ours = structops.nn.SampledOutput(E, counts, shared_samples=True, **options)
    each = structops.nn.SampledOutput(E, counts, **options)
    W, b, log_q = ours.linear.weight, ours.linear.bias, (counts / counts.sum()).log().to(device)

    def plain(x: Tensor, target: Tensor) -> Tensor:
        words = torch.cat([target, noise])
        (own, shared), z = F.embedding(words, W).split([N, k]), b[words] - log_q[words]
        scores = [(x * own).sum(1, keepdim=True) + z[:N, None], F.linear(x, shared, z[N:])]
        return F.cross_entropy(torch.cat(scores, 1), torch.zeros_like(target))

    def step(loss: Any, linear: Any) -> Any:
        return torch.autograd.grad(loss(x, target), [x, linear.weight, linear.bias])

    losses = {"structops": (ours, ours), "per position": (each, each), "plain": (plain, ours)}
    return {name: partial(step, loss, owner.linear) for name, (loss, owner) in losses.items()}


def _losses(device: str, name: str) -> Contenders:
    args = Source(device=device).randn(2, 2048, 101).unbind()
    return {"structops": work(TRAINING, getattr(structops, name), *args), "clone": args[0].clone}


_PRODUCTS = [  # count, m, k and n
    (10_000, 4, 4, 4),
    (4096, 12, 8, 5),
    (1024, 16, 16, 16),
    (256, 32, 32, 32),
    (64, 64, 64, 64),
    (8, 256, 256, 256),
]


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    found, case, on_cpu = [], partial(Case, device=device), device == "cpu"
    for mode in (FORWARD, TRAINING):
        for size in _PRODUCTS:
            make, headline = partial(_products, mode, device, *size), on_cpu and mode == FORWARD
            found.append(case(f"baddbmm, {mode}", str(size), make, ("torch",), headline))
        for sizes in (64, 128, 128), (640, 128, 128), (4, 32, 64, 64):
            make, headline = partial(_grids, mode, device, *sizes), on_cpu and sizes[0] == 64
            found.append(case(f"affine_grid, {mode}", str(sizes), make, ("torch",), headline))
    found += warp_cases(device)
    K, E, V = 101, 256, 50_000
    found.append(
        case(
            f"index_linear, {TRAINING}",
            str((2048, K, E, V)),
            partial(_scores, device, 2048, K, E, V, True),
            agree=("gather", "sampled_addmm"),
            headline=on_cpu,
            input_bytes=4 * V * E,
            memory_of="gather",
            rounds=7,
        )
    )
    for N in (2048, 20_480):
        table, make = "index_linear, growth and memory", partial(_scores, device, N, K, E, V, False)
        found.append(case(table, str((N, K, E, V)), make, input_bytes=4 * E * (N + V)))
    for words in (16_000, 50_000, 200_000) * (not on_cpu):  # `auto` passes over the last two
        table = f"index_linear, deterministic, {TRAINING}"
        make = partial(_deterministic_scores, device, words)
        found.append(case(table, f"V = {words:,}", make, ("derivation",)))
    for sizes in ((2048, 100, 256, 50_000), (4096, 1024, 128, 100_000)):
        table = f"SampledOutput with shared samples, (N, k, E, V), {TRAINING}"
        found.append(case(table, str(sizes), partial(_negatives, device, *sizes), rounds=7))
    for name in ("nce_loss", "sampled_softmax_loss"):
        table = f"Sampled losses, (2048, 101), {TRAINING}"
        found.append(case(table, name, partial(_losses, device, name)))
    return found
