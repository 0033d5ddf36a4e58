"""Sizes past their limits are refused before anything is allocated."""

import pytest

from structops.nn import VarGRU, VarLSTM, VarSkipGRU, VarSkipLSTM

pytestmark = pytest.mark.parametrize("kind", [VarLSTM, VarGRU, VarSkipLSTM, VarSkipGRU])


@pytest.mark.parametrize(
    ("name", "limit"), [("input_size", 2**28), ("hidden_size", 2**28), ("num_layers", 1024)]
)
def test_past_a_limit(kind, name, limit):
    for size in (limit + 1, 2**63, 2**70):
        with pytest.raises(ValueError, match=f"^{name} must be at most {limit}, got {size}"):
            kind(**{"input_size": 2, "hidden_size": 2, name: size})


def test_all_the_weights_together(kind):
    assert kind(8192, 8192, 8, bidirectional=True, device="meta").num_layers == 8
    with pytest.raises(ValueError, match=r"^input_size, hidden_size and num_layers must make"):
        kind(8192, 8192, 64, device="meta")


def test_the_noise(kind):
    module = kind(64, 64, dropout=0.5)
    for size in (2**28, 2**40, 2**70):
        with pytest.raises(ValueError, match=r"^batch_size must .* at most .* got "):
            module.reset_noise(size)
