"""The recurrent family's rows: samples, oracles and bad calls.

The modules draw their own noise, so their rows call the function beneath them, which is given it.
The modules' own suite wants one tensor in and one out, and gets subclasses that do that.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import structops
from structops._testing.rows import REAL, Arguments, BadCall, ModuleRow, Row, Source, with_backward
from structops.recurrent.arguments import in_working_precision
from structops.recurrent.layer import as_output, run_layer
from structops.recurrent.through_time import GATED, PER_STEP, Layer


def recurrent_layer(a: Layer, reverse: bool = False) -> tuple[Tensor, ...]:
    """The outputs, and an LSTM's last c, in any real dtype and under autocast."""
    reals, dtype = in_working_precision(a.reals())
    output, c = run_layer(a._replace(**reals), reverse)
    return tuple(as_output(y, dtype) for y in ([output] if a.c is None else [output, c]))


def _normalised(parts: list[Tensor], gain: Tensor, bias: Tensor | None) -> list[Tensor]:
    groups = [torch.cat(x, -1) for x in ([parts[:2], parts[2:]] if len(parts) == 3 else [parts])]
    y = torch.cat(
        [(x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() for x in groups], -1
    )
    return list(
        (y * gain.flatten() + (0 if bias is None else bias.flatten())).chunk(len(parts), -1)
    )


def _products(
    v: Tensor, noise: Any, w: Tensor, b: Any, gain: Tensor | None, G: int
) -> list[Tensor]:
    w = w if w.dim() == 3 else torch.stack([part.T for part in w.chunk(G)])
    owns = [w[k] if noise is None else noise[k][..., None] * w[k] for k in range(G)]
    parts = [(v[..., None] * own).sum(-2) for own in owns]
    if gain is not None:
        return _normalised(parts, gain, b)
    return parts if b is None else [x + y for x, y in zip(parts, b.reshape(G, -1), strict=True)]


def dense_layer(a: Layer, reverse: bool = False) -> tuple[Tensor, ...]:
    """The outputs, and an LSTM's last c.

    The noise moves onto the weights, which gives each sample matrices of its own. A skip picks from
    a list of all T + 1 states, in which those that are not computed yet are still the initial one.
    """
    T, h, c, G = len(a.input), a.h, a.c, 3 if a.c is None else 4
    states: list[Any] = [a.hidden_skip] * (T + 1)
    for t in reversed(range(T)) if reverse else range(T):
        live = torch.ones_like(h[..., :1]).bool() if a.mask is None else a.mask[t, ..., None]
        skipped = a.hidden_skip
        for k, state in enumerate(states if a.skip_connect is not None else []):
            skipped = state.where(a.skip_connect[t, ..., None] == k, skipped)  # type: ignore[index]
        if a.skip_reset is not None and skipped is not None:
            skipped = skipped.where(~a.skip_reset[t, ..., None], 0)
        if a.reset is not None:
            stays = ~a.reset[t, ..., None]
            h, c = h.where(stays, 0), None if c is None else c.where(stays, 0)
        x, v = a.input[t].where(live, 0), h if skipped is None else torch.cat([h, skipped], -1)
        p = _products(x, a.noise_in, a.w_ih, a.b_ih, a.gain_ih, G)
        q = _products(v, a.noise_hidden, a.w_hh, a.b_hh, a.gain_hh, G)
        first, second = (p[0] + q[0]).sigmoid(), (p[1] + q[1]).sigmoid()
        if c is None:
            new = (1 - second) * (p[2] + first * q[2]).tanh() + second * h
        else:
            c = (second * c + first * (p[2] + q[2]).tanh()).where(live, c)
            shown = c if a.gain_c is None else _normalised([c], a.gain_c, a.b_c)[0]
            new = (p[3] + q[3]).sigmoid() * shown.tanh()
            new = new if a.w_hr is None else (new[..., None, :] * a.w_hr).sum(-1)
        h = states[t if reverse else t + 1] = new.where(live, h)
    output = torch.stack(states[:-1] if reverse else states[1:])
    return (output,) if c is None else (output, c)


def _gates(x: Tensor, w: Tensor, b: Tensor | None, noise: Tensor | None) -> Tensor:
    x = x.expand(len(w), -1, -1) if noise is None else x * noise
    return torch.bmm(x, w) if b is None else torch.baddbmm(b[:, None], x, w)


def plain_cell(x: Tensor, v: Tensor, state: list[Tensor], *others: Tensor) -> list[Tensor]:
    """The next [h] or [h, c]. `v` is what the gates see of the past."""
    w_ih, w_hh, b_ih, b_hh, noise_in, noise_hidden = others
    p, q = _gates(x, w_ih, b_ih, noise_in), _gates(v, w_hh, b_hh, noise_hidden)
    if len(state) == 1:
        (p_r, p_z, p_n), (q_r, q_z, q_n) = p, q
        n = (p_n + (p_r + q_r).sigmoid() * q_n).tanh()
        return [n + (p_z + q_z).sigmoid() * (state[0] - n)]
    i, f, g, o = p + q
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def draw(
    source: Source,
    lstm: bool,
    skips: bool,
    T: int,
    inputs: int,
    H: int,
    norm: bool = False,
    P: int = 0,
) -> Layer:
    """A random layer. Each optional tensor may be absent. `P` is the size of a projection.

    With a small input, the states and biases are as small, which tests the activations near zero. A
    large one gets weights to match, or every gate would saturate and every gradient be zero.
    """
    G, K, batch, randn = 3 + lstm, (P or H) * (1 + skips), source.batch, source.randn
    generator = torch.Generator().manual_seed(source.seed)

    def maybe(tensor: Tensor) -> Any:
        return tensor.to(source.device) if source.pick([False, True, True]) else None

    small, large = min(source.scale, 1), max(source.scale, 1)
    index = torch.randint(T + 1, (T, *batch), generator=generator)
    indices = [torch.int32, torch.int64]
    return Layer(
        input=source.data(T, *batch, inputs),
        h=randn(*batch, P or H, scale=small),
        w_ih=randn(G, inputs, H, scale=inputs**-0.5 / large),
        w_hh=randn(G, K, H, scale=K**-0.5),
        c=randn(*batch, H, scale=small) if lstm else None,
        hidden_skip=randn(*batch, H, scale=small) if skips else None,
        b_ih=maybe(randn(G, H, scale=small)),
        b_hh=maybe(randn(G, H, scale=small)),
        noise_in=maybe(randn(G, *batch, inputs, scale=0.7)),
        noise_hidden=maybe(randn(G, *batch, K, scale=0.7)),
        mask=maybe(torch.rand(T, *batch, generator=generator) < 0.8),
        skip_connect=index.to(source.device, source.pick(indices)) if skips else None,
        reset=maybe(torch.rand(T, *batch, generator=generator) < 0.2),
        skip_reset=maybe(torch.rand(T, *batch, generator=generator) < 0.2) if skips else None,
        w_hr=randn(P, H, scale=H**-0.5) if P else None,
        gain_ih=randn(G, H, scale=0.7) if norm else None,
        gain_hh=randn(G, H, scale=0.7) if norm else None,
        gain_c=randn(H, scale=0.7) if norm and lstm else None,
        b_c=maybe(randn(H, scale=small)) if norm and lstm else None,
    )


def as_in_torch(a: Layer) -> Layer:
    """`a`, with its weights laid out as torch's modules have them."""
    given = {k: x for k in GATED if (x := getattr(a, k)) is not None}
    return a._replace(
        **{k: x.transpose(1, -1).flatten(0, 1).contiguous() for k, x in given.items()}
    )


def _drop_in(lstm: bool, norm: bool, source: Source) -> Arguments:
    """A norm over a few numbers is mostly rounding, so it gets more."""
    T, inputs, H = _sizes(source)
    H, inputs = (max(H, 6), max(inputs, 2)) if norm else (H, inputs)
    P = source.pick([0, H // 2 + 1, 0]) if lstm else 0
    return *as_in_torch(draw(source, lstm, False, T, inputs, H, norm, P)), source.pick(
        [True, False]
    )


def _sizes(source: Source) -> tuple[int, int, int]:
    """T, I and H."""
    options = [(1, 2, 9, 3), (1, 40, 8, 3), (1, 64, 16, 7, 21)]
    T, inputs, H = (min(source.size(*sizes), max(source.largest - 1, 2)) for sizes in options)
    return T, inputs, H


def _flat(function: Callable[..., Any], names: list[str], required: int) -> Callable[..., Any]:
    """`function`, with a signature from which the suite learns the names of its arguments."""
    kind, empty = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.empty
    defaults = [empty] * required + [False if k == "reverse" else None for k in names[required:]]
    parameters = [
        inspect.Parameter(k, kind, default=x) for k, x in zip(names, defaults, strict=True)
    ]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _too_narrow(a: Layer) -> list[tuple[Layer, type[Exception], str]]:
    wrong = [(k, x[..., 1:]) for k, x in a.reals().items() if k != "w_ih"] + [("w_ih", a.w_ih[1:])]
    wrong += [("w_hh", a.w_hh[:, 1:]), ("w_ih", a.w_ih[0, 0]), ("w_ih", a.w_ih[..., :0])]
    return [(a._replace(**{k: x}), ValueError, k) for k, x in wrong]


def _complete(source: Source, lstm: bool, skips: bool) -> Any:
    return draw(replace(source, choose=lambda options: options[-1]), lstm, skips, 5, 4, 6)


def _bad_layers(lstm: bool, skips: bool, source: Source) -> list[BadCall]:
    a = _complete(source, lstm, skips)
    wrong: list[Any] = [("input", a.input[:0], ValueError), ("h", a.h[:2], ValueError)]
    wrong += [("mask", a.mask[1:], ValueError), ("mask", a.mask.long(), TypeError)]
    wrong += [("mask", a.mask.to("meta"), ValueError), ("gain_hh", a.b_hh, ValueError)]
    wrong += [("reset", a.reset[1:], ValueError), ("reset", a.reset.float(), TypeError)]
    if skips:
        k = a.skip_connect
        wrong += [("skip_connect", k[:, 1:], ValueError), ("skip_connect", k.float(), TypeError)]
        for index in (-1, 6, 2**32) if source.device == "cpu" else ():  # a GPU would assert
            wrong.append(("skip_connect", k.index_fill(0, torch.tensor(4), index), IndexError))
    calls = _too_narrow(a) + [(a._replace(**{k: x}), error, k) for k, x, error in wrong]
    return [BadCall((*layer, False), error, name) for layer, error, name in calls]


_BATCH_DIMS = dict.fromkeys(["h", "hidden", "c", "hidden_skip"], 0)
_BATCH_DIMS |= dict.fromkeys(["noise_in", "noise_hidden", *PER_STEP], 1)
_row = partial(
    Row,
    family="recurrent",
    dtypes=REAL,
    autocast="result",
    kernels=("recurrent_layer", "recurrent_layer_vjp"),
)


def _dims(names: list[str], shift: int, *args: Any) -> tuple[int | None, ...]:
    dims = _BATCH_DIMS | {"input": 1 - shift}
    return tuple(None if x is None else dims.get(k) for k, x in zip(names, args, strict=True))


def _on_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(a, reverse)`, for the suite's flat list of arguments."""

    def flat(*args: Any) -> Any:
        *tensors, reverse = args
        return function(Layer(*tensors), reverse)

    return flat


def _layer_row(name: str, lstm: bool, skips: bool, **more: Any) -> Row:
    names = [*Layer._fields, "reverse"]
    more.setdefault(
        "sample", lambda s: (*draw(s, lstm, skips, *_sizes(s)), s.pick([lstm, not lstm]))
    )
    return _row(
        name,
        function=_flat(_on_layer(recurrent_layer), names, 4),
        oracle=_on_layer(dense_layer),
        bad_calls=partial(_bad_layers, lstm, skips),
        batch_dims=partial(_dims, names, 0),
        output_batch_dims=(1, 0)[: 1 + lstm],
        **more,
    )


def _cell_row(cell: Callable[..., Any], lstm: bool, skips: bool) -> Row:
    """The suite takes a flat list of tensors, so this row pairs up an LSTM's h and c."""
    fields = ["input", "h", *["c"] * lstm, *["hidden_skip"] * skips, "w_ih", "w_hh"]
    fields += ["b_ih", "b_hh", "noise_in", "noise_hidden"]
    names = {k: "hidden" if k == "h" and not lstm else k for k in fields}

    def arguments(a: Layer) -> Arguments:
        return a.input[0], *(getattr(a, k) for k in fields[1:])

    def function(x: Tensor, h: Tensor, *args: Any) -> Any:
        if not lstm:
            return cell(x, h, *args)
        c, *others = args
        return cell(x, (h, c), *others)

    def oracle(x: Tensor, *args: Any) -> Any:
        output, *c = dense_layer(Layer(x[None], **dict(zip(fields[1:], args, strict=True))))
        return (output[0], *c) if lstm else output[0]

    def peer(x: Tensor, *args: Any) -> Any:
        a: Any = Layer(x, **dict(zip(fields[1:], args, strict=True)))
        v = torch.cat([a.h, a.hidden_skip], -1) if skips else a.h
        others = a.w_ih, a.w_hh, a.b_ih, a.b_hh, a.noise_in, a.noise_hidden
        return tuple(plain_cell(x, v, [a.h, a.c][: 1 + lstm], *others))

    def bad_calls(source: Source) -> list[BadCall]:
        a = _complete(source, lstm, skips)
        noises = a.noise_in[0], a.noise_in[:1], a.noise_in[:, :2]
        wrong = _too_narrow(a) + [(a._replace(noise_in=x), ValueError, "noise_in") for x in noises]
        wrong += [(a._replace(h=h), ValueError, "h") for h in (a.h[:2], a.h[0, 0])]
        return [BadCall(arguments(layer), error, names[k]) for layer, error, k in wrong]

    return _row(
        cell.__name__,
        function=_flat(function, list(names.values()), len(fields) - 4),
        sample=lambda source: arguments(draw(source, lstm, skips, 1, *_sizes(source)[1:])),
        oracle=oracle,
        peer=peer,
        bad_calls=bad_calls,
        batch_dims=partial(_dims, list(names.values()), 1),
        output_batch_dims=(0, 0)[: 1 + lstm],
    )


class VarLSTM(structops.nn.VarLSTM):
    """Returns only its output."""

    def forward(self, input: Tensor) -> Any:  # type: ignore[override]
        return super().forward(input)[0]


class LSTM(structops.nn.LSTM):
    """Is reset at its third step, and returns only its output."""

    def forward(self, input: Any) -> Any:  # type: ignore[override]
        known = isinstance(input, Tensor) and input.dim() > 1
        reset = input.new_ones(input.shape[:-1], dtype=torch.long).cumsum(0) == 3 if known else None
        return super().forward(input, reset=reset)[0]


class GRU(structops.nn.GRU):
    """Returns only its output."""

    def forward(self, input: Tensor) -> Any:  # type: ignore[override]
        return super().forward(input)[0]


class VarSkipGRU(structops.nn.VarSkipGRU):
    """Skips to its first output, and returns only its output."""

    def forward(self, input: Any) -> Any:  # type: ignore[override]
        known = isinstance(input, Tensor)
        skips = input.new_ones(input.shape[:-1], dtype=torch.long) if known else input
        return super().forward(input, skips)[0]


def _layer_work(input: Tensor, w_ih: Tensor, w_hh: Tensor) -> tuple[float, float]:
    return with_backward(input.shape[:-1].numel() * (w_ih.numel() + w_hh.numel()))


OPERATORS = [
    _layer_row(
        "nn.VarSkipLSTM",
        lstm=True,
        skips=True,
        multiply_adds={"recurrent_layer": _layer_work},
    ),
    _layer_row("nn.LSTM", lstm=True, skips=False, sample=partial(_drop_in, True, False)),
    _layer_row("nn.LSTM", True, False, sample=partial(_drop_in, True, True), variant="layer_norm"),
    _layer_row("nn.GRU", False, False, sample=partial(_drop_in, False, True), variant="layer_norm"),
    _layer_row("nn.VarGRU", lstm=False, skips=False),
    _layer_row("nn.VarLSTM", lstm=True, skips=False),
    _layer_row("nn.VarSkipGRU", lstm=False, skips=True),
    _cell_row(structops.var_lstm_cell, lstm=True, skips=False),
    _cell_row(structops.var_gru_cell, lstm=False, skips=False),
    _cell_row(structops.skip_lstm_cell, lstm=True, skips=True),
    _cell_row(structops.skip_gru_cell, lstm=False, skips=True),
]
MODULES = [
    ModuleRow("LSTM", partial(LSTM, 6, 8, 2, bidirectional=True, proj_size=3), (6, 6)),
    ModuleRow("GRU", partial(GRU, 6, 8, batch_first=True, layer_norm=True), (6, 6)),
    ModuleRow("VarLSTM", partial(VarLSTM, 6, 5, num_layers=2, bidirectional=True), (6, 6)),
    ModuleRow("VarSkipGRU", partial(VarSkipGRU, 6, 5, batch_first=True), (6, 6)),
]
