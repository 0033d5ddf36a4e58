"""What a row of the operator table holds.

A row does not list its inputs. It draws them from a `Source`, which decides the dtype, the device,
the batch shape, how large sizes may be and the scale of the data. The source also makes the
choices: from a seed, or on Hypothesis's behalf.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

REAL = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
COMPLEX = (torch.complex64, torch.complex128)
Arguments = tuple[Any, ...]


@dataclass
class Source:
    """Where a sample's tensors and choices come from.

    No size should be above `largest`. `scale` is the size of the data, as opposed to the weights.
    """

    dtype: torch.dtype = torch.float32
    batch: tuple[int, ...] = (3,)
    largest: int = 8
    seed: int = 0
    choose: Callable[[Sequence[Any]], Any] | None = None
    device: torch.device | str = "cpu"
    scale: float = 1.0

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._generator = torch.Generator().manual_seed(self.seed)

    def pick(self, options: Sequence[Any]) -> Any:
        """One of the options."""
        return (self.choose or self._random.choice)(options)

    def size(self, *options: int) -> int:
        """One of these sizes, or `largest` if that is less."""
        return min(int(self.pick(options)), self.largest)

    def fitting(self, *options: int) -> int:
        """One of those sizes that are not above `largest`."""
        return int(self.pick([size for size in options if size <= self.largest]))

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Gaussian numbers, the same on every device, without touching the global random state."""
        values = torch.randn(shape, dtype=self.dtype, generator=self._generator)
        return (values if scale == 1 else values * scale).to(self.device)

    def data(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Gaussian numbers at this source's scale."""
        return self.randn(*shape, scale=scale * self.scale)


def with_backward(count: float, factor: float = 2) -> tuple[float, float]:
    """A forward's multiply-adds, and its backward's: by default a product for each factor."""
    return count, factor * count


class BadCall(NamedTuple):
    """Arguments that must raise `error`, with a message that starts with the `culprit`'s name."""

    args: Arguments
    error: type[Exception]
    culprit: str


@dataclass(frozen=True)
class Row:
    """A public operator.

    - `sample(source)` draws valid positional arguments.
    - `oracle(*args)` is an independent, dense and differentiable way to the same result.
    - `bad_calls(source)` lists wrong shapes and values; wrong types and devices are tried anyway.
    - `batch_dims(*args)` and `output_batch_dims` say where the batch starts in each, if it has one.
    - `sample_dims` is how many dimensions follow the batch in the first argument that has one.
    - `huge(source)` draws arguments with long rows, for a test to repeat past 2^31 elements.
    - `kernels` are those that a forward and backward run, if not `<name>` and `<name>_vjp`.
    - `multiply_adds` has, by kernel, a function of some of its arguments that counts those of the
      forward and the backward. A lone sum or product is one. One row for each kernel gives it.
    - `peer` is the usual way to the same result in plain torch, if the derivation is not.
    - `timed` is what the sweep calls, if `function` does more than call the operator.
    - `plain` says that it is written in torch's own operators, and has no kernel.
    - `approximate` says that the gradient is the oracle's by definition, and not the result's.
    - `rounded_twice` lists the results, outputs and then gradients, that in half precision are
      computed from a rounded one.
    - `structured` says that arguments stop being valid if their rows or columns are repeated.
    - `mixes_dtypes` says that its tensors need not share one, and that the first may be integer.
    - `exceptions` gives, by topic of the contract, what does not hold and why.
    - `ran_on` names the GPUs on which its CUDA kernels have passed the test suite.
    """

    name: str
    family: str
    function: Callable[..., Any]
    sample: Callable[[Source], Arguments]
    oracle: Callable[..., Any]
    bad_calls: Callable[[Source], list[BadCall]]
    batch_dims: Callable[..., tuple[int | None, ...]]
    output_batch_dims: tuple[int | None, ...] = (0,)
    sample_dims: int = 1
    huge: Callable[[Source], Arguments] | None = None
    dtypes: tuple[torch.dtype, ...] = REAL + COMPLEX
    autocast: str | None = "product"
    variant: str = ""
    kernels: tuple[str, ...] = ()
    multiply_adds: Mapping[str, Callable[..., tuple[float, float]]] = field(default_factory=dict)
    peer: Callable[..., Any] | None = None
    timed: Callable[..., Any] | None = None
    plain: bool = False
    approximate: bool = False
    rounded_twice: tuple[int, ...] = ()
    structured: bool = False
    mixes_dtypes: bool = False
    exceptions: Mapping[str, str] = field(default_factory=dict)
    ran_on: tuple[str, ...] = ()
    device: str = "cpu"

    def __post_init__(self) -> None:
        if not (self.kernels or self.plain):
            object.__setattr__(self, "kernels", (self.name, f"{self.name}_vjp"))

    @property
    def has_backward(self) -> bool:
        """Whether a kernel computes its gradient."""
        return not self.plain and self.kernels[-1].endswith("_vjp")

    @property
    def title(self) -> str:
        """The name, with the variant if there is one."""
        return f"{self.name} ({self.variant})" if self.variant else self.name

    def on(self, device: str) -> "Row":
        """This row, drawing its tensors on `device`."""

        def moved(draw: Any) -> Any:
            return draw and (lambda source: draw(replace(source, device=device)))

        draws = {name: moved(getattr(self, name)) for name in ("sample", "bad_calls", "huge")}
        return replace(self, device=device, **draws)


@dataclass(frozen=True)
class ModuleRow:
    """A public module. `build` takes `device` and `dtype`; an input ends in `input_shape`.

    `random` says whether it starts from random parameters.
    """

    title: str
    build: Callable[..., torch.nn.Module]
    input_shape: tuple[int, ...]
    random: bool = True
