"""What the cells do beyond the contract suite's flat, unbroadcast calls."""

import itertools

import pytest
from support import ROWS, assert_agree, sample, substitute

import structops
from structops._testing.check import differentiate

NAMES = ["var_lstm_cell", "var_gru_cell", "skip_lstm_cell", "skip_gru_cell"]


@pytest.mark.parametrize("name", NAMES)
def test_each_optional_argument_may_be_absent_on_its_own(name, device):
    row = ROWS[name].on(device)
    args = sample(row)
    for absent in itertools.product([False, True], repeat=4):
        some = substitute(args, {len(args) - 4 + i: None for i in range(4) if absent[i]})
        found, grads = differentiate(row.function, some)
        assert_agree(found, differentiate(row.oracle, some, grads)[0])


@pytest.mark.parametrize("name", NAMES)
def test_batch_dimensions_broadcast(name, each_backend):
    row = ROWS[name]
    args = sample(row, batch=(2, 3))

    for i, dim in enumerate(row.batch_dims(*args)):
        if dim is not None:

            def expanded(*some, i=i, dim=dim):
                less = some[i] if some[i].dim() == args[i].dim() else some[i].unsqueeze(dim)
                return row.oracle(*substitute(some, {i: less.expand_as(args[i])}))

            for less in args[i].narrow(dim + 1, 0, 1), args[i].select(dim, 0):
                found, grads = differentiate(row.function, substitute(args, {i: less}))
                assert_agree(found, differentiate(expanded, substitute(args, {i: less}), grads)[0])


def test_results_may_be_changed_in_place():
    row = ROWS["var_lstm_cell"]

    def clamped(*args):
        return tuple(y.clamp_(-0.3, 0.3) for y in row.function(*args))

    found, grads = differentiate(clamped, sample(row))
    expected = differentiate(
        lambda *x: tuple(y.clamp(-0.3, 0.3) for y in row.oracle(*x)), sample(row), grads
    )
    assert_agree(found, expected[0])


def test_an_lstm_wants_a_pair_and_a_gru_does_not():
    x, h, c, *weights = sample(ROWS["var_lstm_cell"], batch=(2,))
    assert_agree(*(structops.var_lstm_cell(x, kind([h, c]), *weights) for kind in (list, tuple)))
    for hidden in (h, (h,), (h, c, c), None):
        with pytest.raises(TypeError, match=r"^hidden must be a pair of tensors \(h, c\), got"):
            structops.var_lstm_cell(x, hidden, *weights)
    with pytest.raises(TypeError, match=r"^hidden must be a Tensor, got tuple"):
        structops.var_gru_cell(x, (h, c), *weights)
