"""Batches of matrices at which torch's own batched LU can hang, or be wrong."""

import math

import numpy as np
import pytest
import torch
from spectra import randn
from support import assert_agree, threads
from torch.func import grad, jvp, vmap

import structops
from structops.spectral.lu import inverse

N = 200


@pytest.fixture
def one_lu_at_a_time():
    """Only Intel's processors show the fault, so this looks for the calls that lead to it."""
    with threads(1), torch.profiler.profile(record_shapes=True) as profile:
        yield
    shapes = [e.input_shapes[0] for e in profile.events() if "lu_factor" in e.name]
    assert shapes and all(math.prod(shape[:-2]) == 1 for shape in shapes)


def test_nearest_rotations(one_lu_at_a_time):
    A = randn(2, 2, N, N)
    found = structops.nearest_rotation(A)
    assert_agree(torch.tensor(np.linalg.det(found)), torch.ones(2, 2).double())
    assert_agree(vmap(structops.nearest_rotation)(A[0]), found[0])


def test_the_dominant_eigenvectors_gradient(one_lu_at_a_time):
    X, g = randn(3, N, N) + 1, randn(N, seed=1)

    def loss(X, solve=structops.power_iteration):
        return (solve(X @ X.mT) @ g).square().sum()

    expected = grad(loss)(X, lambda M: torch.linalg.eigh(M).eigenvectors[..., -1])
    assert_agree([grad(loss)(X), vmap(grad(loss))(X)], [expected] * 2)


def test_the_inverse_has_torchs_derivatives(one_lu_at_a_time):
    A, change = torch.eye(N) + randn(2, N, N) / 100, randn(2, N, N, seed=1)

    def derivatives(function):
        return jvp(grad(lambda A: function(A).sin().sum()), (A,), (change,))

    expected = derivatives(lambda A: torch.stack([one.inverse() for one in A]))
    assert_agree(derivatives(inverse), expected)
