"""An operand that a batch shares costs memory once, and gives the result of its copies."""

from functools import partial

import pytest
import torch
from allocation import check_shared

from structops import learned_nonlin

activation = partial(learned_nonlin, dim=1)


@pytest.mark.parametrize("own", [(1, 8, 16), (4096, 8, 1), (1, 1, 16)], ids=str)
def test_an_expanded_input(own, each_backend):
    x, params = torch.randn(own).expand(4096, 8, 16), torch.randn(8, 9, requires_grad=True)
    check_shared(activation, x, params, most=1.9 * x.nbytes)  # the result has x.nbytes


def test_expanded_parameters(each_backend):
    x, params = torch.randn(2, 2048, requires_grad=True), torch.randn(257).expand(2048, 257)
    check_shared(activation, x, params, most=params.nbytes / 4)
