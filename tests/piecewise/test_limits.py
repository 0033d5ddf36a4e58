"""Sizes past their limits are refused before anything is allocated."""

import pytest
import torch

import structops
from structops.nn import LearnedNonlin

RELU = torch.nn.Sequential(torch.nn.ReLU())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("num_channels", LearnedNonlin),
        ("num_pieces", lambda n: LearnedNonlin(3, n)),
        ("num_pieces", lambda n: structops.replace_activations(RELU, torch.ones(2), num_pieces=n)),
        ("dim", lambda n: structops.replace_activations(RELU, torch.ones(2), dim=n)),
        ("dim", lambda n: structops.learned_nonlin(torch.ones(2), torch.ones(1, 3), n)),
        ("dim", lambda n: structops.learned_nonlin(torch.ones(2), torch.ones(1, 3), -n)),
    ],
)
def test_past_a_limit(name, call):
    for size in (2**28 + 2, 2**63, 2**70):
        with pytest.raises(ValueError, match=f"^{name} must .* got "):
            call(size)


def test_channels_times_pieces():
    assert LearnedNonlin(2**28, 64, device="meta").params.shape == (2**28, 65)
    with pytest.raises(ValueError, match=r"^num_channels and num_pieces must make at most"):
        LearnedNonlin(2**28, 66, device="meta")


def test_plot_stops_at_the_first_channel_that_is_missing():
    with pytest.raises(IndexError, match=r"^channels must be between -3 and 2, got 3"):
        LearnedNonlin(3).plot(range(2**60))
