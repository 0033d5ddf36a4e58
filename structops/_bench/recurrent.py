"""The recurrent family's benchmarks.

`loop` is what one writes without structops: two `baddbmm` and the gates for each step, under
autograd. `torch` is `nn.LSTM` or `nn.GRU`, without dropout, resets or skips. With resets, `loop`
calls that module one step at a time, as sb3-contrib does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing.recurrent import plain_cell
from structops._testing.rows import Source
from structops.recurrent.stack import bernoulli_noise
from structops.runtime.rules import as_tuple


def plain_loop(module: Any, x: Tensor, skips: Tensor | None = None) -> tuple[Tensor]:
    """The output of a one-layer module in training.

    With skips, it writes its outputs into one table and indexes that.
    """
    (T, B, _), parameters = x.shape, list(module.parameters())
    pairs = zip(module.dropout, parameters, strict=False)
    noises: Any = [bernoulli_noise(p, (module._gates, B, w.shape[1]), w) for p, w in pairs]
    state, outputs = [x.new_zeros(B, module.hidden_size)] * (module._gates - 2), []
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
    skips = [(torch.rand(T, B) * torch.arange(1, T + 1)[:, None]).long().to(device)] * ours._skips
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
        fused = (torch.nn.LSTM if ours._gates == 4 else torch.nn.GRU)(H, H, device=device)
        contenders["loop"] = partial(step, ours, partial(plain_loop, ours), *skips)
        contenders["torch"] = partial(step, fused, fused)
    return contenders


def loop_with_resets(module: Any, x: Tensor, reset: Tensor) -> tuple[Tensor]:
    """torch's LSTM or GRU, a step at a time."""
    state, outputs = (
        [x.new_zeros(1, x.shape[1], module.hidden_size)] * (1 + (module.mode == "LSTM")),
        [],
    )
    for x_t, stays in zip(x, 1 - reset.to(x.dtype)[..., None], strict=True):
        state = [stays * part for part in state]
        y, hx = module(x_t[None], state if len(state) == 2 else state[0])
        state = list(as_tuple(hx))
        outputs.append(y)
    return (torch.cat(outputs),)


def _normalised_loop(module: Any, x: Tensor) -> tuple[Tensor]:
    """An LSTM with layer normalisation, whose input's part is done for all steps at once."""
    w_ih, w_hh, b_ih, b_hh, gain_ih, gain_hh, gain_c, b_c = module.parameters()
    h = c = x.new_zeros(x.shape[1], module.hidden_size)
    outputs = []
    for p in F.layer_norm(x @ w_ih.T, b_ih.shape, gain_ih, b_ih):
        i, f, g, o = (p + F.layer_norm(h @ w_hh.T, b_hh.shape, gain_hh, b_hh)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * F.layer_norm(c, b_c.shape, gain_c, b_c).tanh())
    return (torch.stack(outputs),)


def _drop_ins(device: str, name: str, variant: str, T: int, B: int, H: int) -> Contenders:
    """One step in fifty is reset. Packed sequences have every length up to T."""
    fused = getattr(torch.nn, name)(H, H, device=device)
    ours = getattr(structops.nn, name)(H, H, device=device, layer_norm=variant == "layer_norm")
    ours.load_state_dict(fused.state_dict(), strict=False)
    x, g = Source(device=device).randn(2, T, B, H)
    reset = g[..., 0] > 2.05

    def step(module: Any, function: Callable[..., Any]) -> Any:
        y = function(leaf := x.detach().requires_grad_())[0]
        return y, *torch.autograd.grad(y, [leaf, *module.parameters()], g)

    if variant == "rollout":
        state = tuple(g.expand(2, B, H)[:, None].clone()) if name == "LSTM" else g.clone()
        run = torch.no_grad()(lambda module, **resets: module(x, state, **resets)[0])
        return {"structops": partial(run, ours, reset=reset), "torch": partial(run, fused)}
    if variant == "packed":
        lengths = torch.linspace(T, 1, B).long()
        packed = pack_padded_sequence(x, lengths)
        x, g = packed.data, pack_padded_sequence(g, lengths).data
        return {
            key: partial(step, m, lambda data, m=m: m(packed._replace(data=data))[0])
            for key, m in (("structops", ours), ("torch", fused))
        }
    loop = partial(loop_with_resets, fused, reset=reset)
    if variant == "layer_norm":
        with torch.no_grad():  # or the first gain makes it chaotic, and no two programs agree
            ours.gain_hh_l0.fill_(0.3)
        return {
            "structops": partial(step, ours, ours),
            "loop": partial(step, ours, partial(_normalised_loop, ours)),
        }
    found: Contenders = {"structops": partial(step, ours, partial(ours, reset=reset))}
    return found | {"loop": partial(step, fused, loop), "torch": partial(step, fused, fused)}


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
_EPISODES = (128, 8, 128), (50, 32, 256)


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    found, case = [], partial(Case, device=device)
    episodes = [(name, "resets", size) for size in _EPISODES for name in ("LSTM", "GRU")]
    others = [("LSTM", "layer_norm", _EPISODES[0]), ("LSTM", "packed", (100, 64, 128))]
    for name, variant, size in episodes + others:
        make, agree = (
            partial(_drop_ins, device, name, variant, *size),
            ("torch" if variant == "packed" else "loop",),
        )
        label, headline = f"{size}, {name}, {variant}", (variant, device) == ("resets", "cpu")
        found.append(case(f"LSTM and GRU, {TRAINING}", label, make, agree, headline))
    for name, H in [("LSTM", 64), ("LSTM", 128), ("LSTM", 256), ("GRU", 128)]:
        make = partial(_drop_ins, device, name, "rollout", 1, 8, H)
        found.append(case("One step of a rollout", f"{1, 8, H}, {name}", make))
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
