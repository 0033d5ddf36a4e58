"""The operator table: it is complete, and its samples and oracles hold."""

import pytest
import torch

import structops
from structops._testing import spectral
from structops._testing.check import Yardstick, compare
from structops._testing.rows import Source
from structops._testing.table import MODULES, OPERATORS, rows_of


def each(rows):
    return pytest.mark.parametrize("entry", rows, ids=lambda row: row.title)


def test_a_source_repeats_itself_and_obeys_a_chooser():
    assert Source(seed=1).randn(4).equal(Source(seed=1).randn(4))
    assert Source(choose=max).pick([1, 3, 2]) == 3


def test_every_public_operator_and_module_has_a_row():
    helpers = {"backend", "bit_reversal", "nn", "transforms", "twiddle_list_concat"}
    helpers |= {name for name in structops.__all__ if "adapter" in name or "replace" in name}
    helpers |= {"add_hadamard_rotations", "from_pretrained", "theta_from_pixels"}
    names = {row.name for row in OPERATORS} | {f"nn.{row.title.split()[0]}" for row in MODULES}
    names -= {"nn.Transform"}
    # The first is a variant of `affine_grid`. The others have no parameters or a random result,
    # and tests of their own.
    names |= {"nn.LegacyAffineGrid", "nn.Permutation", "nn.SampledOutput"}
    modules = {f"nn.{name}" for name in structops.nn.__all__}
    assert names == set(structops.__all__) - helpers | modules


def test_every_kernel_has_a_count_of_multiply_adds():
    counted = {name for row in OPERATORS for name in row.multiply_adds}
    assert {name.removesuffix("_vjp") for row in OPERATORS for name in row.kernels} <= counted


@each(OPERATORS)
def test_a_default_sample_meets_the_oracle(entry):
    assert compare(entry, entry.sample(Source(torch.float64)), dense=True).share <= 1


@each(rows_of("butterfly"))
def test_a_butterfly_oracle_agrees_by_torchs_own_measure(entry):
    args = entry.sample(Source(torch.float64, largest=32))
    torch.testing.assert_close(entry.function(*args), entry.oracle(*args))


@pytest.mark.parametrize("seed", range(10))
def test_the_piecewise_oracle_agrees_by_torchs_own_measure(seed):
    (row,) = rows_of("piecewise")
    args = row.sample(Source(torch.float64, largest=64, seed=seed))
    torch.testing.assert_close(row.function(*args), row.oracle(*args))


def test_the_spectral_peers_agree_with_each_other():
    Q = spectral.rotations(Source(), (), 4)
    M = Q * torch.tensor([1.0, 2, 3, 9]) @ Q.T
    torch.testing.assert_close(spectral.sqrtm(M) @ spectral.sqrtm(M), M)
    v = spectral.power_iteration(M, torch.ones(4, 1))
    torch.testing.assert_close(v @ v.T, spectral.eigenprojector(M, 1))


def test_one_wrong_element_fails_beside_samples_a_million_times_larger():
    row = OPERATORS[0]
    twiddle, x, *options = row.sample(Source(largest=64, scale=1e-6))
    x[:-1] *= 1e6
    yardstick = Yardstick(row, (twiddle, x, *options), dense=True)
    y = row.function(twiddle, x, *options).contiguous()
    assert yardstick.judge(0, y).share <= 1
    y.view(-1)[-1] += 1e-4 * y[-1].abs().max()
    assert yardstick.judge(0, y).share > 1
