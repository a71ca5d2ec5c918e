import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from truetune.data.rows import Row
from truetune.data.sharing import computed_tokens, walk
from truetune.engine.mesh.dealing import deal


def row(*ids):
    return Row(np.array([*ids, 0], np.int32), np.ones(len(ids) + 1, bool))


def loads(rows, hands):
    return [computed_tokens(walk([rows[i] for i in hand])) if hand else 0 for hand in hands]


@given(st.lists(st.lists(st.integers(0, 2), max_size=12), max_size=20), st.integers(1, 6))
def test_each_row_with_targets_is_dealt_once_and_no_hand_is_far_over_its_share(texts, count):
    rows = [row(*text) for text in texts]
    hands = deal(rows, count)
    assert len(hands) == count
    assert sorted(i for hand in hands for i in hand) == [i for i, t in enumerate(texts) if t]
    if branches := walk(rows):
        longest = max(map(len, texts))
        assert max(loads(rows, hands)) <= computed_tokens(branches) / count + 2 * longest


def test_rows_with_one_long_prefix_stay_together():
    rows = [row(*[index % 2] * 100, index) for index in range(8)]
    assert sorted(map(sorted, deal(rows, 2))) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_rows_that_share_nothing_balance_by_tokens():
    rows = [row(*[index] * length) for index, length in enumerate([90, 80, 10, 20])]
    assert loads(rows, deal(rows, 2)) == [100, 100]
