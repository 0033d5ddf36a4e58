"""Programs written against a release keep working, and its checkpoints keep loading."""

import json
from importlib import import_module

import pytest
import torch
from catalogue import CATALOGUE, output
from promises import CHECKPOINTS, SIGNATURES, SPACES, broken, signatures
from support import assert_agree

RECORD = "run `python tests/promises.py`"
SAVED = {
    name: entry
    for file in sorted(CHECKPOINTS.glob("*.pt"))
    for name, entry in torch.load(file, weights_only=True).items()
}


def test_signatures_only_grow():
    released, now = json.loads(SIGNATURES.read_text()), signatures()
    if "structops.gp" not in SPACES:
        released = {k: v for k, v in released.items() if not k.startswith("structops.gp.")}
    assert not [name for name, old in released.items() if name not in now or broken(old, now[name])]
    assert released == now, RECORD


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (["x", "n=1", "* eps=0", "* more=0"], False),
        (["x", "n=1", "more=0", "eps=0"], False),
        (["y", "n=1", "* eps=0"], True),
        (["x", "n=2", "* eps=0"], True),
        (["x", "* n=1", "* eps=0"], True),
        (["x", "more=0", "n=1", "* eps=0"], True),
        (["x", "n=1"], True),
        (["x", "n=1", "* eps=0", "* more"], True),
    ],
)
def test_what_counts_as_a_break(new, breaks):
    assert broken(["x", "n=1", "* eps=0"], new) == breaks


def test_every_module_has_a_checkpoint():
    things = [getattr(s, name) for s in map(import_module, SPACES) for name in s.__all__]
    modules = {t.__name__ for t in things if isinstance(t, type) and issubclass(t, torch.nn.Module)}
    assert modules == {name.partition(",")[0] for name in CATALOGUE}, "add it to tests/catalogue.py"
    assert CATALOGUE.keys() <= SAVED.keys(), RECORD


@pytest.mark.parametrize("name", SAVED)
def test_a_released_checkpoint_loads_whole_and_gives_its_output(name, each_backend):
    if name.startswith("Grid"):
        pytest.importorskip("gpytorch")
    (state, inputs, expected), module = SAVED[name], CATALOGUE[name][0]().eval()
    module.load_state_dict(state)
    assert_agree(output(module, inputs), expected, 1e-5)
