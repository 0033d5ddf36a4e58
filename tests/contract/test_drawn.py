"""The kernel against the derivation, on inputs that Hypothesis draws."""

import math
from dataclasses import replace

import pytest
import torch
from layouts import LAYOUTS
from support import each_row

from structops.tools.check import compare, map_tensors
from structops.tools.rows import Source

given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")


@each_row
@pytest.mark.fuzz
@given(data=st.data())
@pytest.mark.full_on_emulator
def test_drawn_shapes_strides_and_dtypes(row, data):
    choices = []

    def choose(options):
        choices.append(data.draw(st.sampled_from(list(options))))
        return choices[-1]

    largest = choose([16, 256, 4096])
    limit = 70 if largest < 4096 else 9
    batch = data.draw(st.tuples(st.integers(0, limit)) | st.lists(st.integers(1, 3), max_size=3))
    source = Source(choose(row.dtypes), tuple(batch), largest, choose(range(99)), choose)
    # Repeated values cancel, or pile up, in a way that says nothing about the kernel.
    layouts = [name for name in LAYOUTS if name not in ("expanded columns", "one number")]
    if row.structured:
        layouts = [name for name in layouts if name not in ("negated", "expanded rows")]

    def sample(source):
        return map_tensors(lambda x: LAYOUTS[source.choose(layouts)](x), row.sample(source))

    def sample_again(seed):
        made = iter(choices)
        return sample(replace(source, seed=seed, choose=lambda _: next(made)))

    choices.clear()
    args = sample(source)
    # A lone sample's result may be one number, which says little of anybody's mean square error.
    lone = math.prod(batch) == 1 and source.dtype in (torch.float32, torch.complex64)
    assert compare(row, args, *map(sample_again, range(100, 107) if lone else ())).share <= 1
