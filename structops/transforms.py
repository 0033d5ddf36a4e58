"""Trainable modules that start as exact fast transforms."""

from .butterfly.permutation import bit_reversal
from .butterfly.transforms import (
    Transform,
    circulant,
    dct,
    dst,
    fft,
    hadamard,
    idct,
    idst,
    ifft,
    toeplitz,
)

__all__ = [
    "Transform",
    "bit_reversal",
    "circulant",
    "dct",
    "dst",
    "fft",
    "hadamard",
    "idct",
    "idst",
    "ifft",
    "toeplitz",
]
