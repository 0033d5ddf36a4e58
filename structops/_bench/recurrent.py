"""The recurrent family's benchmarks.

`loop` is what one writes without structops: two `baddbmm` and the gates for each step, under
autograd. `torch` is `nn.LSTM` or `nn.GRU`, without dropout or skips.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing.recurrent import plain_cell
from structops._testing.rows import Source
from structops.recurrent.stack import bernoulli_noise


def plain_loop(module: Any, x: Tensor, skips: Tensor | None = None) -> tuple[Tensor]:
    """The output of a one-layer module in training.

    With skips, it writes its outputs into one table and indexes that.
    """
    (T, B, _), parameters = x.shape, list(module.parameters())
    noises: Any = list(map(bernoulli_noise, module.dropout, [(B,)] * 2, parameters))
    state, outputs = [x.new_zeros(B, module.hidden_size)] * (module.gates - 2), []
    table, samples = x.new_zeros(T + 1, *state[0].shape), torch.arange(B, device=x.device)
    for t, x_t in enumerate(x):
        v = state[0] if skips is None else torch.cat([state[0], table[skips[t], samples]], 1)
        state = plain_cell(x_t, v, state, *parameters, *noises)
        outputs.append(state[0])
        if skips is not None:
            table[t + 1] = state[0]
    return (torch.stack(outputs),)


def _layers(mode: str, device: str, name: str, T: int, B: int, H: int, peers: bool) -> Contenders:
    """Every call starts from the same seed, so that the loop draws the noise that we do."""
    ours = getattr(structops.nn, name)(H, H, dropout=0.25, device=device)
    x, g = Source(device=device).randn(2, T, B, H)
    skips = [(torch.rand(T, B) * torch.arange(1, T + 1)[:, None]).long().to(device)] * ours.skips
    generator = (
        torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator
    )
    x = x.clone().requires_grad_()

    def step(module: Any, function: Callable[..., Any], *extra: Tensor) -> Any:
        generator.manual_seed(0)
        with torch.set_grad_enabled(mode == TRAINING):
            y = function(x, *extra)[0]
        return y if mode == FORWARD else (y, *torch.autograd.grad(y, [x, *module.parameters()], g))

    contenders: Contenders = {"structops": partial(step, ours, ours, *skips)}
    if peers:
        fused = (torch.nn.LSTM if ours.gates == 4 else torch.nn.GRU)(H, H, device=device)
        contenders["loop"] = partial(step, ours, partial(plain_loop, ours), *skips)
        contenders["torch"] = partial(step, fused, fused)
    return contenders


def _cells(mode: str, device: str, B: int, H: int) -> Contenders:
    randn = Source(device=device).randn
    args = *randn(3, B, H), *randn(2, 4, H, H, scale=H**-0.5), *randn(2, 4, H)
    noises = randn(2, 4, B, H).unbind()

    def ours(x: Tensor, h: Tensor, c: Tensor, *others: Tensor) -> Any:
        return structops.var_lstm_cell(x, (h, c), *others, *(n.to(x.device) for n in noises))

    def plain(x: Tensor, h: Tensor, c: Tensor, *others: Tensor) -> Any:
        return tuple(plain_cell(x, h, [h, c], *others, *(n.to(x.device) for n in noises)))

    return {"structops": work(mode, ours, *args), "baddbmm": work(mode, plain, *args)}


_NAMES = "VarLSTM", "VarGRU", "VarSkipLSTM", "VarSkipGRU"
_SIZES = (100, 8, 64), (50, 32, 256)  # T, B and H


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    found, case = [], partial(Case, device=device)
    for mode in (TRAINING, FORWARD):
        table, headline = f"Recurrent layers, {mode}", (mode, device) == (TRAINING, "cpu")
        for size in _SIZES:
            for name in _NAMES:
                make = partial(_layers, mode, device, name, *size, True)
                found.append(case(table, f"{size}, {name}", make, ("loop",), headline))
        for B, H in (1, 256), (8, 64), (32, 256):
            make = partial(_cells, mode, device, B, H)
            found.append(case("var_lstm_cell", f"{B, H}, {mode}", make, ("baddbmm",)))
    for name in ("VarLSTM", "VarSkipGRU"):
        for T in (1000, 10_000):
            make = partial(_layers, TRAINING, device, name, T, 8, 64, False)
            table, label = "Recurrent layers, growth and memory", f"{T, 8, 64}, {name}"
            found.append(case(table, label, make, input_bytes=4 * T * 8 * 64))
    return found
