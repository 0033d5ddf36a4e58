"""An operand that a batch shares costs memory once, and gives the result of its copies."""

import pytest
import torch
from allocation import check_shared

from structops import var_gru_cell, var_lstm_cell
from structops.nn import VarGRU, VarLSTM, VarSkipGRU, VarSkipLSTM

INPUTS, H = 1024, 2


def leaf(*shape):
    return (torch.randn(shape) / 8).requires_grad_()


@pytest.mark.parametrize(
    ("of_input", "of_state", "of_noise"),
    [
        ((), (64, 64), None),
        ((64, 1), (1, 64), None),
        ((64, 1), (), (1, 64)),
        ((64,), (64, 1), (1,)),
    ],
    ids=str,
)
def test_a_cell_that_broadcasts(of_input, of_state, of_noise, each_backend):
    def cell(x, h, w_ih, w_hh, noise=None):
        return var_lstm_cell(x, (h, h), w_ih, w_hh, noise_in=noise)

    def written_out(x, h, w_ih, w_hh, *noise):
        x, h = (v.expand(64, 64, -1).contiguous() for v in (x, h))
        noise = [v.view(4, 1, -1, INPUTS).expand(4, 64, 64, -1).contiguous() for v in noise]
        return cell(x, h, w_ih, w_hh, *noise)

    args = [leaf(*of_input, INPUTS), leaf(*of_state, H), leaf(4, INPUTS, H), leaf(4, H, H)]
    args += [leaf(4, *of_noise, INPUTS)] if of_noise else []
    check_shared(cell, *args, most=2**24, reference=written_out)  # the size of one copy


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cell_with_an_expanded_input(dtype, each_backend):
    x = torch.randn(INPUTS, dtype=dtype).expand(4096, INPUTS)
    rest = [leaf(*shape).to(dtype) for shape in ((4096, H), (3, INPUTS, H), (3, H, H))]
    check_shared(var_gru_cell, x, *rest, most=2**23)


@pytest.mark.parametrize(
    "kind",
    [
        VarLSTM,
        *(pytest.param(k, marks=pytest.mark.full) for k in (VarGRU, VarSkipGRU)),
        VarSkipLSTM,
    ],
)
@pytest.mark.parametrize("own", [(1, 256), pytest.param((16, 1), marks=pytest.mark.full)], ids=str)
def test_a_module_with_an_expanded_input(kind, own, each_backend):
    module, x = kind(INPUTS, H, bidirectional=True), torch.randn(*own, INPUTS) / 8
    skips, mask = [torch.randint(17, (16, 256))] * kind._skips, torch.rand(16, 256) < 0.8

    def run(x, *_):
        output, state = module(x, *skips, mask=mask)
        return torch.cat([output.flatten(), state[-1].flatten()])

    check_shared(run, x.expand(16, 256, INPUTS), *module.parameters(), most=0.75 * 2**24)


def test_samples_of_vmap_share_the_weights():
    args = leaf(256, 64), leaf(256, 64), leaf(3, 64, 64), leaf(3, 64, 64)
    batched = torch.vmap(var_gru_cell, (0, 0, None, None))
    check_shared(batched, *args, most=2**22, reference=var_gru_cell)
