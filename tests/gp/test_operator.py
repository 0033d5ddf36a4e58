"""The operator, under linear_operator's own suite and against dense matrices."""

import unittest

import pytest
import torch
from support import assert_agree, kernels_run_by

from structops._testing.interpolation import dense, sparse
from structops._testing.rows import Source

pytest.importorskip("gpytorch")
from linear_operator import operators
from linear_operator.test import linear_operator_test_case as suite

from structops.gp import InterpolatedLinearOperator
from structops.gp.operator import MultilevelToeplitz
from structops.gp.toeplitz import grid_lags, multilevel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def written_out(op):
    left = dense(op.left_interp_indices, op.left_interp_values, op.base_linear_op.size(-2))
    right = dense(op.right_interp_indices, op.right_interp_values, op.base_linear_op.size(-1))
    return left @ op.base_linear_op.to_dense() @ right.mT


class TestSuite(suite.LinearOperatorTestCase, unittest.TestCase):
    seed, batch, should_test_sample = 0, (), True

    def create_linear_op(self):
        indices = torch.tensor([[0, 1], [2, 3], [3, 4], [4, 5]]).repeat(*self.batch, 1, 1)
        values = torch.tensor([[0.1, 0.9], [1, 2], [0.5, 1], [1, 3]]).repeat(*self.batch, 1, 1)
        root = torch.randn(*self.batch, 6, 6)
        base = (root @ root.mT + torch.eye(6)).requires_grad_()
        left, right = (values.clone().requires_grad_() for _ in range(2))
        return InterpolatedLinearOperator(base, indices, left, indices, right)

    def evaluate_linear_op(self, linear_op):
        return written_out(linear_op)

    def test_bilinear_derivative(self):
        """The suite's own wants a gradient for integer indices to match, which stock fails too."""
        op = self.create_linear_op()
        left, right = torch.randn(2, *self.batch, 4, 3)
        leaves = [x for x in op.representation() if x.requires_grad]
        expected = torch.autograd.grad((left * (written_out(op) @ right)).sum(), leaves)
        found = [grad for grad in op._bilinear_derivative(left, right) if grad is not None]
        assert_agree(found, expected, 1e-5)


class TestSuiteInABatch(TestSuite):
    batch = (3,)


class TestSuiteInTwoBatches(TestSuite):
    batch, skip_slq_tests, should_test_sample = (2, 3), True, False


class TestToeplitz(suite.LinearOperatorTestCase, unittest.TestCase):
    seed, batch, should_test_sample = 0, (), True

    def create_linear_op(self):
        lags = grid_lags([2, 3], torch.ones(2)) @ torch.tensor([[1, 0.5], [0, 1]])
        table = (-lags.norm(dim=-1) * (1 + torch.rand(*self.batch, 1, 1))).exp()
        return MultilevelToeplitz(table.requires_grad_(), 2)

    def evaluate_linear_op(self, linear_op):
        return multilevel(linear_op.table, 2)


class TestToeplitzInTwoBatches(TestToeplitz):
    batch, skip_slq_tests, should_test_sample = (2, 3), True, False


def rectangular(batch=()):
    source = Source(torch.float64, batch)
    parts = source.randn(*batch, 5, 8), *sparse(source, 11, 3, 5), *sparse(source, 9, 2, 8)
    leaves = [x.requires_grad_() for x in parts if x.is_floating_point()]
    return InterpolatedLinearOperator(*parts), leaves


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_a_rectangular_base_differentiates(batch):
    op, leaves = rectangular(batch)
    left, right = (Source(torch.float64).randn(*batch, rows, 2) for rows in (11, 9))
    expected = torch.autograd.grad(written_out(op) @ right, leaves, left)
    assert_agree(torch.autograd.grad(op @ right, leaves, left), expected)
    assert_agree(torch.autograd.grad(op.mT @ left, leaves, right), expected)
    assert_agree([g for g in op._bilinear_derivative(left, right) if g is not None], expected)


def test_blocks_and_entries_are_those_of_the_dense_matrix():
    rows, columns = torch.tensor([[3], [-1], [3]]), torch.tensor([[8, 0, -2, 4]])
    every, each_own = torch.arange(2)[:, None, None], torch.stack([rows, rows.flip(0) - 1])
    for batch, index, block in [
        ((), (rows, columns), True),
        ((), (..., rows, columns[0]), True),
        ((), (columns, rows), False),
        ((), (rows[:, 0], columns[0, :3]), False),
        ((2,), (every, each_own, columns), True),
        ((2,), (every.flip(0), rows, columns), False),
        ((2,), (slice(None), rows, columns), False),
    ]:
        op, leaves = rectangular(batch)
        found, expected = op[index], written_out(op)[index]
        assert_agree(found, expected)
        assert_agree(*(torch.autograd.grad(y.square().sum(), leaves) for y in (found, expected)))
        assert bool(kernels_run_by(lambda: op[index])) == block  # noqa: B023


def test_indices_out_of_range_raise():
    op, _ = rectangular()
    with pytest.raises(IndexError, match=r"^index must be between -11 and 10"):
        op[torch.tensor([[11]]), torch.tensor([[0]])]
    op.left_interp_indices[0, 0] = -1
    for use in (op.to_dense, lambda: op[torch.tensor([0]), torch.tensor([0])]):
        with pytest.raises(IndexError, match=r"indices must be at least 0"):
            use()


def test_products_with_operators_stay_lazy():
    op, _ = rectangular()
    x = Source(torch.float64).randn(9, 9)
    for other in (operators.DiagLinearOperator(x[0]), operators.DenseLinearOperator(x)):
        assert isinstance(op @ other, operators.LinearOperator)
        assert_agree((op @ other).to_dense(), written_out(op) @ other.to_dense())
