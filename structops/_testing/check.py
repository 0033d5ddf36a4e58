"""When `structops check` and the contract suite take two results to agree.

Two correct float32 programs round differently, so neither is the other's yardstick. Both are
measured against float64 on the same inputs, and the kernel may be at most four times as far off as
the derivation, plus a few units of rounding. This goes for the outputs and for every gradient, for
each sample of a batch, and for its worst element: one wrong number fails, at any scale.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from structops._testing.rows import Arguments, Row, Source
from structops.runtime.backends import backend
from structops.runtime.rules import as_tuple

_SINGLE, _DOUBLE = torch.finfo(torch.float32), torch.finfo(torch.float64)


def _is_inexact(arg: Any) -> bool:
    return isinstance(arg, Tensor) and (arg.is_floating_point() or arg.is_complex())


def map_tensors(function: Callable[[Tensor], Tensor], args: Sequence[Any]) -> Arguments:
    """`args`, with `function` applied to the floating-point and complex tensors among them."""
    return tuple(function(a) if _is_inexact(a) else a for a in args)


def on_device(args: Sequence[Any], device: str) -> Arguments:
    """`args` with all their tensors moved, also integer ones and those in lists."""
    return tuple(
        a.to(device)
        if isinstance(a, Tensor)
        else [*on_device(a, device)]
        if isinstance(a, list)
        else a
        for a in args
    )


def in_double(args: Sequence[Any]) -> Arguments:
    """The same values in float64 or complex128."""
    return map_tensors(lambda a: a.to(torch.promote_types(a.dtype, torch.float64)), args)


def differentiate(
    function: Callable[..., Any], args: Arguments, grads: Sequence[Tensor] | None = None
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The outputs followed by all gradients; and the output gradients, random unless given."""
    args = map_tensors(lambda a: a.detach().requires_grad_(), args)
    outputs = as_tuple(function(*args))
    grads = grads or [Source(y.dtype, seed=7, device=y.device).randn(*y.shape) for y in outputs]
    leaves = [a for a in args if isinstance(a, Tensor) and a.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
    return [*(y.detach() for y in outputs), *gradients], grads


def relative_error(found: Tensor, exact: Tensor) -> float:
    """The RMS error over the RMS of `exact`, or the largest over its largest if that is more.

    Only zeros agree with zeros. NaN, or another shape, gives infinity.
    """
    if found.shape != exact.shape:
        return math.inf
    wide = torch.promote_types(torch.promote_types(found.dtype, exact.dtype), torch.float64)
    error, size = (found.to(wide) - exact.to(wide)).abs(), exact.to(wide).abs()
    if not error.any():
        return 0.0
    error, size = error / size.max(), size / size.max()  # so that no square leaves the range
    worst = torch.maximum(error.norm() / size.norm(), error.max()).item()
    return math.inf if math.isnan(worst) else worst


class Verdict(NamedTuple):
    """An error, and how large it may be."""

    error: float
    allowed: float

    @property
    def share(self) -> float:
        """The part of the allowance that is used. Anything but a number up to 1 is a failure."""
        if not math.isfinite(self.allowed) or math.isnan(self.error):
            return math.inf
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    """The one with the largest share."""
    return max(verdicts, key=lambda verdict: verdict.share)


def _by_sample(x: Tensor, dim: int | None, batch: torch.Size) -> Tensor:
    """`x` with a row for each sample if it has the `batch` at `dim`, and else as one row."""
    if dim is None or x.shape[dim : dim + len(batch)] != batch:
        return x.reshape(1, -1)
    dims = range(len(batch))
    return x.movedim([dim + d for d in dims], [*dims]).reshape(batch.numel(), -1)


class _Result:
    """One output or gradient: its exact value, and the error allowed in each sample.

    Each sample of a batch is judged alone, so that a large one hides nothing in a small one. A
    gradient that is summed over the batch is one sample. Its error is taken twice, as an RMS and as
    the worst element, and so is its size. Relative to that size, it is allowed:

    - in float32, four times the derivation's error plus 4 eps, and never more than 1e-5;
    - in float64, 1e-13, as there is no better yardstick;
    - in half precision, which is computed in float32, 1e-5 beyond one rounding of each element.
      A result that its row lists as `rounded_twice` gets eps in place of 1e-5.

    The derivation's error is that of the same sample, or of the whole batch if that is more. No
    size has a floor, though an error below the dtype's range is not counted.
    """

    def __init__(
        self, exact: Tensor, derived: Tensor, dim: int | None, batch: torch.Size, twice: bool
    ) -> None:
        self.exact, self.dtype, self.dim, self.batch = exact, derived.dtype, dim, batch
        self.eps = torch.finfo(self.dtype).eps
        self.size = self.measure(exact)
        self.least, self.most = self.size + math.inf, self.size * 0
        if self.eps == _SINGLE.eps:
            theirs = self.measure(derived - exact)
            pooled = theirs.norm(dim=1, keepdim=True) / self.size.norm(dim=1, keepdim=True)
            theirs = theirs.maximum(pooled.nan_to_num(0) * self.size)
            self.allowed = (4 * theirs + 4 * self.eps * self.size).minimum(1e-5 * self.size)
        else:
            usual = 1e-13 if self.eps == _DOUBLE.eps else self.eps if twice else 1e-5
            self.allowed = usual * self.size

    def measure(self, x: Tensor) -> Tensor:
        """Each sample's RMS and largest magnitude, (2, samples)."""
        if not x.numel():
            return x.real.new_zeros(2, 1)
        rows = _by_sample(x.abs(), self.dim, self.batch)
        return torch.stack([rows.norm(dim=1) / math.sqrt(rows.shape[1]), rows.amax(1)])

    def admit(self, draw: Tensor) -> None:
        """Takes in one draw of the rounding errors that are made nearby, in float64.

        Times the ratio of the two precisions, a draw is float32's. A sample may always be off by 4
        eps of its size, plus four times `largest + 1.5 (largest - least)` of the draws. Where an
        error is made of many numbers, the draws are alike and this is their common size. Where it
        comes from one number, the largest of 16 draws is about two standard deviations and the
        least is near zero. That makes five, which a normal error passes once in two million times.
        The kernel's own error is never averaged.
        """
        eps = min(self.eps, _SINGLE.eps)
        error = self.measure(draw).nan_to_num(0, 0) * (eps / _DOUBLE.eps)
        self.least, self.most = self.least.minimum(error), self.most.maximum(error)
        likely = self.most + 1.5 * (self.most - self.least)
        self.allowed = self.allowed.maximum(4 * likely + 4 * eps * self.size)

    def errors(self, found: Tensor) -> Tensor:
        """Each sample's, but for underflow and for half precision's one rounding."""
        underflow = 2**-24 if self.dtype == torch.float16 else torch.finfo(self.dtype).tiny
        error = (found - self.exact).abs() - underflow
        if self.eps > _SINGLE.eps:
            error -= self.eps / 2 * self.exact.abs()
        return self.measure(error.clamp_(min=0))

    def verdict(self, errors: Tensor) -> Verdict:
        """On the sample that uses most of its allowance, relative to its size or its terms'."""
        i = (errors / self.allowed).where(errors != 0, 0).argmax()
        unit = self.size.maximum(self.most / min(self.eps, _SINGLE.eps))
        error, allowed, size = (float(x.flatten()[i]) for x in (errors, self.allowed, unit))
        return Verdict(error / (size or 1), allowed / (size or 1))


def _rounding_errors(
    function: Callable[..., Any], args: Arguments, grads: Sequence[Tensor]
) -> Iterator[list[Tensor]]:
    """Draws of the rounding error in each result of `differentiate`, in float64.

    A result that cancels has an error of the size of its terms, and the derivation may have a much
    smaller one by luck. So the error of the exact result's own program is measured nearby. That is
    the oracle where there is one, so that an unstable derivation cannot excuse itself.

    Every argument moves along a random line, by about 1e-10 of itself a step. The function is
    straight there, so a result's distance from the chord between its two neighbours is rounding
    error and nothing else.
    """
    seeds = count()

    def direction(x: Tensor) -> Tensor:
        return 1e-10 * x * Source(x.dtype, seed=next(seeds), device=x.device).randn(*x.shape)

    start = (*args, *grads)
    line = list(zip(start, map_tensors(direction, start), strict=True))

    def evaluate(step: float) -> list[Tensor]:
        moved = tuple(x + step * d if _is_inexact(x) else x for x, d in line)
        with backend("torch"):
            return differentiate(function, moved[: len(args)], moved[len(args) :])[0]

    # Even steps could repeat one rounding, and at step 0 the function may have a kink.
    r, s = 1.0, 2**1.5
    before, here = evaluate(r), evaluate(s)
    for t in (k**1.5 for k in count(3)):
        after, w = evaluate(t), (t - s) / (t - r)
        yield [
            (w * a + (1 - w) * c - b) / math.hypot(w, 1 - w, 1)
            for a, b, c in zip(before, here, after, strict=True)
        ]
        r, s, before, here = s, t, here, after


class Yardstick:
    """Judges the results of `differentiate(row.function, args, self.grads)`.

    The exact ones are the float64 derivation's, or with `dense` the oracle's.
    """

    def __init__(self, row: Row, args: Arguments, dense: bool = False) -> None:
        reference = row.oracle if dense else row.function
        with backend("torch"):
            derived, self.grads = differentiate(row.function, args)
            wide = in_double(args), in_double(self.grads)
            exact, _ = differentiate(reference, *wide)
        places = list(zip(args, row.batch_dims(*args), strict=True))
        batch = next(x.shape[dim : -row.sample_dims] for x, dim in places if dim is not None)
        dims = [*row.output_batch_dims, *(dim for x, dim in places if _is_inexact(x))]
        self._results = [
            _Result(truth, theirs, dim, batch, k in row.rounded_twice)
            for k, (truth, theirs, dim) in enumerate(zip(exact, derived, dims, strict=True))
        ]
        self._nearby = islice(_rounding_errors(reference, *wide), 16)

    def judge(self, k: int, found: Tensor) -> Verdict:
        """The verdict on result `k`. Nearby errors are drawn only while the call is close."""
        result = self._results[k]
        if found.shape != result.exact.shape or found.dtype != result.dtype:
            return Verdict(math.inf, 0.0)
        errors = result.errors(found)
        while (verdict := result.verdict(errors)).share > 0.75 and math.isfinite(verdict.error):
            if (draw := next(self._nearby, None)) is None:
                break
            for each, nearby in zip(self._results, draw, strict=True):
                each.admit(nearby)
        return verdict


def compare(row: Row, args: Arguments, *, dense: bool = False) -> Verdict:
    """The current back end's worst result, against the float64 derivation or `dense` oracle."""
    yardstick = Yardstick(row, args, dense)
    found, _ = differentiate(row.function, args, yardstick.grads)
    return worst_of(yardstick.judge(k, y) for k, y in enumerate(found))


def scales_for(dtype: torch.dtype) -> list[float]:
    """The scales other than 1 at which this dtype is checked. float16 cannot hold them."""
    return [] if dtype == torch.float16 else [1e-6, 1e6]


def check_row(row: Row, quick: bool = False) -> Iterator[tuple[torch.dtype, Verdict]]:
    """The worst verdict in each dtype, as `structops check` reports it.

    Small samples meet the oracle, and larger ones, unless `quick`, the float64 derivation.
    """
    plans = [((), 8), ((2, 3), 64), ((37,), 128), ((5,), 1024), ((35,), 2048)]
    for i, dtype in enumerate(row.dtypes):
        small, large = scales_for(dtype) or (1, 1)
        sources = [
            Source(dtype, *plan, seed=10 * i + j, scale=scale)
            for j, (plan, scale) in enumerate(zip(plans, (1, small, 1, large, 1), strict=True))
        ]
        chosen = [source for source in sources if source.largest <= 128 or not quick]
        yield dtype, worst_of(compare(row, row.sample(s), dense=s.largest <= 128) for s in chosen)
