"""Steps dealt into a few static shapes."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_kit import chats
from truetune.engine.head import NO_TARGET
from truetune.engine.tpu.rounds import Dealer, aligned

ROWS = st.builds(
    chats, st.integers(1, 30), st.integers(0, 99), st.integers(1, 300), st.integers(2, 60)
)


def contexts(trees):
    """What each target is given to read, and the target itself."""
    for tree, at in zip(*np.nonzero(trees.targets != NO_TARGET), strict=True):
        source = trees.sources[tree, at]
        seen = np.flatnonzero(trees.ends[tree, : source + 1] > source)
        assert trees.positions[tree, seen].tolist() == list(range(len(seen)))
        yield [*trees.tokens[tree, seen].tolist(), int(trees.targets[tree, at])]


@pytest.mark.parametrize("dealer_for", [Dealer.sharing, partial(Dealer.apart, context=700)])
@given(steps=st.lists(ROWS, min_size=1, max_size=6), unseen=ROWS, slices=st.integers(1, 8))
def test_each_target_is_dealt_once_in_one_of_three_shapes(dealer_for, steps, unseen, slices):
    longest = aligned(max(len(row.ids) for rows in (*steps, unseen) for row in rows))
    dealer = dealer_for(steps, slices, longest, 1024)
    assert len(dealer.shapes) <= 3 and dealer.width % slices == 0
    dealt = []
    for trees, owners in dealer.deal(unseen):
        assert trees.tokens.shape in [(dealer.width, nodes) for nodes in dealer.shapes]
        dealt += zip(owners.tolist(), contexts(trees), strict=True)
    assert sorted(dealt) == sorted(
        (index, row.ids[: at + 1].tolist())
        for index, row in enumerate(unseen)
        for at in row.target_positions
    )


def test_a_shared_prompt_is_computed_once_on_each_slice():
    rows = chats(16, prompt=200, turn=5)
    ((trees, _),) = Dealer.sharing([rows], 4, 256, 2048).deal(rows)
    assert trees.tokens.shape == (4, 256)


def test_one_long_row_does_not_pad_the_other_steps():
    steps = [chats(4, seed) for seed in range(20)] + [chats(1, prompt=1000)]
    dealer = Dealer.sharing(steps, 4, 1152, 2048)
    assert [next(dealer.deal(steps[at]))[0].tokens.shape[1] for at in (0, -1)] == [128, 1152]
