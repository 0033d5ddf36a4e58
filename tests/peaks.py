"""How much memory a piece of work takes."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(work):
    """The most that tensors made by `work()` hold at one time, inside kernels too."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def held_bytes(*tensors):
    """The memory behind these tensors."""
    return sum(x.untyped_storage().nbytes() for x in tensors if isinstance(x, torch.Tensor))


def peak_share(function, *args):
    """The peak of a forward and backward, over the memory of the arguments and the result."""
    leaves, results = [x for x in args if getattr(x, "requires_grad", False)], []

    def work():
        results.append(function(*args))
        if leaves:
            torch.autograd.grad(results[0].sum(), leaves)

    return peak_bytes(work) / held_bytes(*args, *results)
