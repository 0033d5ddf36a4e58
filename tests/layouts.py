"""Ways for a tensor to lie in memory."""

import torch


def sliced(x):
    return x.new_empty([2 * size for size in x.shape])[(slice(1, None, 2),) * x.dim()].copy_(x)


def padded(x):
    return x.new_empty([size + 1 for size in x.shape])[tuple(map(slice, x.shape))].copy_(x)


def expanded(x, dim):
    return x.narrow(dim, 0, min(1, x.shape[dim])).expand_as(x)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: sliced(x) if x.numel() < 5000 else torch.stack([x, x], -1)[..., 1],
    "padded": padded,
    "expanded rows": lambda x: expanded(x, 0),
    "expanded columns": lambda x: expanded(x, -1),
    "one number": lambda x: x.flatten()[:1].sum().expand_as(x),
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x,
    "unaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "conjugated": torch.conj,
    "negated": lambda x: torch.complex(x, -x).conj().imag if x.dtype == torch.float32 else x,
}
# These repeat values within a sample.
CHANGING = ("expanded columns", "one number")
