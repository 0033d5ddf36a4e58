"""Counting the bytes that torch allocates."""

from itertools import accumulate

import torch
from support import assert_agree
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves


def peak_bytes(work):
    """The most that `work()` holds at once on the CPU, inside kernels too."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def check_shared(function, *args, most, reference=None):
    """A training step holds at most `most` bytes, and agrees with `reference` on dense copies."""
    leaves = [x for x in args if x.requires_grad]
    leaves += function.parameters() if isinstance(function, torch.nn.Module) else []
    results = []

    def step(function, args):
        y = tree_leaves(function(*args))[0]
        results.append([y, *(torch.autograd.grad(y, leaves, grad) if leaves else ())])

    with torch.no_grad():
        grad = torch.randn_like(tree_leaves(function(*args))[0])
    step(reference or function, [x.contiguous() for x in args])
    assert 0 < peak_bytes(lambda: step(function, args)) <= most
    assert_agree(results[1], results[0], max(1e-5, torch.finfo(grad.dtype).eps))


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
