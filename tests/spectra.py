"""Matrices with chosen eigenvalues or singular values."""

import torch

from structops._testing.rows import Source
from structops._testing.spectral import rotations


def randn(*shape, seed=1, device="cpu"):
    return Source(torch.float64, seed=seed, device=device).randn(*shape)


def with_spectrum(values, batch=(), device="cpu"):
    """Symmetric float64 matrices, and their eigenvectors."""
    Q = rotations(Source(torch.float64), batch, len(values))
    M = Q * torch.as_tensor(values, dtype=torch.float64) @ Q.mT
    return ((M + M.mT) / 2).to(device), Q.to(device)


def with_singular_values(values, m, n, batch=()):
    """Float64 matrices (..., m, n)."""
    source, values = Source(torch.float64), torch.as_tensor(values, dtype=torch.float64)
    U, V = (rotations(source, batch, size)[..., : len(values)] for size in (m, n))
    return U * values @ V.mT


def gradient(function, M, grad):
    """The gradient for `M`, of a function with one result."""
    M = M.detach().requires_grad_()
    return torch.autograd.grad(function(M), M, grad)[0]
