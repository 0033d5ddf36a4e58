"""The kernel against the derivation, on inputs that Hypothesis draws."""

import pytest
from layouts import LAYOUTS
from support import each_row

from structops._testing.check import compare, map_tensors, scales_for
from structops._testing.rows import Source

given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")


@each_row
@pytest.mark.fuzz
@given(data=st.data())
@pytest.mark.full_on_emulator
def test_drawn_shapes_strides_and_dtypes(row, data):
    def choose(options):
        return data.draw(st.sampled_from(list(options)))

    largest = choose([16, 256, 4096])
    limit = 70 if largest < 4096 else 9
    batch = data.draw(st.tuples(st.integers(0, limit)) | st.lists(st.integers(1, 3), max_size=3))
    dtype = choose(row.dtypes)
    scale = choose([1, *scales_for(dtype)])
    source = Source(dtype, tuple(batch), largest, choose(range(99)), choose, scale=scale)
    # Repeated values cancel, or pile up, in a way that says nothing about the kernel.
    layouts = [name for name in LAYOUTS if name not in ("expanded columns", "one number")]
    if row.structured:
        layouts = [name for name in layouts if name != "expanded rows"]
    args = map_tensors(lambda x: LAYOUTS[choose(layouts)](x), row.sample(source))
    assert compare(row, args).share <= 1
