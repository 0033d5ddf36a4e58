"""The order of the points, and their earlier neighbours."""

import math

import numpy
import pytest
import torch

from structops.gp import vecchia_neighbors
from structops.vecchia.ordering import coarse_to_fine, in_unit_cube


def uniform(count, d):
    return torch.rand(count, d, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


LAYOUTS = {
    "line": uniform(700, 1),
    "plane": uniform(700, 2),
    "space": uniform(700, 4),
    "clusters": uniform(7, 2).repeat(100, 1) + 1e-5 * uniform(700, 2),
    "repeats": uniform(5, 2).repeat(140, 1),
    "one place": torch.ones(700, 3).double(),
    "lattice": torch.cartesian_prod(torch.arange(33.0), torch.arange(17.0)).double(),
    "few": uniform(5, 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_they_are_the_nearest_earlier_points(name):
    x = LAYOUTS[name]
    rank, j = torch.from_numpy(coarse_to_fine(in_unit_cube(x))).argsort(), vecchia_neighbors(x, 9)
    distances = (x[:, None] - x).norm(dim=2).where(rank < rank[:, None], math.inf)
    expected = torch.nn.functional.pad(distances, (0, 9), value=math.inf).sort().values[:, :9]
    found = distances.gather(1, j.clamp(min=0)).where(j >= 0, math.inf)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-9)
    assert all(len(row[row >= 0].unique()) == min(9, r) for row, r in zip(j, rank, strict=True))


def test_in_many_dimensions_they_are_earlier_distinct_and_nearly_the_nearest():
    x = uniform(900, 10)
    rank, j = torch.from_numpy(coarse_to_fine(in_unit_cube(x))).argsort(), vecchia_neighbors(x, 9)
    late = rank >= 9
    distances = torch.cdist(x, x).where(rank < rank[:, None], math.inf)[late]
    assert j[late].sort().values.diff().all()
    assert distances.gather(1, j[late]).sum() < 1.02 * distances.sort().values[:, :9].sum()


def test_every_cluster_gives_a_point_before_any_gives_many():
    assert len(set(coarse_to_fine(in_unit_cube(LAYOUTS["clusters"]))[:8] % 7)) == 7


def test_a_lattice_has_the_same_neighbours_in_any_units_and_row_order():
    x = LAYOUTS["lattice"]
    expected, shuffle = vecchia_neighbors(x), torch.randperm(len(x))
    for other in (74.3 * x + 4e6, 1e-30 * x, x.float(), x.T.contiguous().T):
        assert vecchia_neighbors(other).equal(expected)
    found = vecchia_neighbors(x[shuffle])
    assert shuffle[found].where(found >= 0, -1).equal(expected[shuffle])


def test_no_points_and_bad_ones():
    assert vecchia_neighbors(torch.zeros(0, 2), 3).shape == (0, 3)
    x = uniform(9, 2)
    for args, error, message in [
        ((x.index_fill(0, torch.tensor(4), math.nan),), ValueError, "^x must be finite.* row 4$"),
        ((x[0],), ValueError, "^x must have shape"),
        ((x.repeat(1, 17),), ValueError, "^x must have shape"),
        ((numpy.ones((9, 2)),), TypeError, "^x must"),
        ((x, 0), ValueError, "^num_neighbors must"),
        ((x, 513), ValueError, "^num_neighbors must"),
    ]:
        with pytest.raises(error, match=message):
            vecchia_neighbors(*args)
