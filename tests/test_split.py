"""How arrays are divided among devices."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hybridlm.parallel.split import Section, Split
from tests.inputs.support import seeded


@st.composite
def splits(draw):
    devices, widths = draw(st.sampled_from([2, 3, 4, 6])), st.integers(1, 3)
    kinds = (
        st.builds(Section, st.just("heads"), st.sampled_from([devices, 3 * devices]), widths),
        st.builds(Section, st.just("shared"), st.sampled_from([1, devices // 2, 2 * devices]), widths),
        st.builds(Section, st.just("features"), st.integers(1, 13), st.just(1)),
    )
    return Split(1, tuple(draw(st.lists(st.one_of(kinds), min_size=1, max_size=3)))), devices


@seeded
@given(splits())
def test_spreading_an_array_can_be_undone(case):
    split, devices = case
    whole = np.arange(1, 6 * split.length + 1).reshape(2, -1, 3)
    spread = split.spread(whole, devices)
    assert spread.shape == split.spread_shape(whole.shape, devices)
    np.testing.assert_array_equal(split.whole(spread, devices), whole)
    if all(section.kind != "shared" for section in split.sections):
        assert spread.sum() == whole.sum()
