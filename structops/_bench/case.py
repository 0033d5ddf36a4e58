"""A benchmark case, and the work that it times."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from structops._testing.check import map_tensors, on_device
from structops._testing.rows import Source
from structops.runtime.rules import as_tuple

Contenders = dict[str, Callable[[], Any]]
FORWARD, TRAINING = "forward", "forward + backward"


@dataclass(frozen=True)
class Case:
    """One line of a benchmark table: several contenders on the same work. The first is ours.

    - `contenders()` makes the inputs on `device`, and returns a function to time under each name.
    - `agree` names those whose result (the first, of several) must match ours before any timing.
    - `headline` puts it in `--quick`, and its table in its chapter's overview.
    - `input_bytes`, if set, has our peak memory measured, as a multiple of it. With
      `memory_of`, the unit is that peer's peak instead.
    - `scored` says that each contender returns its error, to be reported.
    - `rounds` is how many turns each takes. A case that needs fewer is slow, and never `--quick`.
    - `chapter` is the name of the file that lists it, and `cases_of` sets it.
    """

    table: str
    label: str
    contenders: Callable[[], Contenders]
    agree: tuple[str, ...] = ()
    headline: bool = False
    input_bytes: int = 0
    device: str = "cpu"
    memory_of: str = ""
    scored: bool = False
    rounds: int = 15
    chapter: str = ""


def work(
    mode: str, function: Callable[..., Any], *args: Any, like: Any = None
) -> Callable[[], Any]:
    """A forward call, or a training step that sends a random gradient to every tensor argument.

    The gradient is dense, and laid out as the result is; or as that of the function `like`, for one
    that cannot run on meta tensors.
    """
    if mode == FORWARD:
        return lambda: function(*args)
    # The layout comes from meta tensors, so that nothing has run when memory is measured.
    likes = as_tuple(inspect.unwrap(like or function)(*on_device(args, "meta")))
    args = map_tensors(lambda x: x.detach().requires_grad_(), args)
    leaves = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    grads = [torch.empty_like(y, device=leaves[0].device) for y in likes]
    for grad in grads:
        grad.copy_(Source(grad.dtype, seed=2).randn(*grad.shape))

    def step() -> Any:
        outputs = as_tuple(function(*args))
        return *outputs, *torch.autograd.grad(outputs, leaves, grads)

    return step
