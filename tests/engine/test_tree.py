import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine_kit import chats, fast_path, row, subject
from truetune.data.sharing import share_saved, walk
from truetune.engine.graphs import aligned, choose_shapes
from truetune.engine.memory import kept_for_backward
from truetune.engine.tree import Size, Tree, cut

ROWS = st.lists(
    st.lists(st.integers(3, 5), min_size=2, max_size=9).map(row), min_size=1, max_size=8
)


@given(ROWS)
def test_each_distinct_prefix_is_one_node_with_its_ancestors_before_it(rows):
    tree = Tree.grow(walk(rows))
    nodes = np.arange(len(tree.tokens))
    paths = [tuple(tree.tokens[(nodes <= i) & (i < tree.ends)]) for i in nodes]
    assert sorted(paths) == sorted({tuple(r.ids[:n]) for r in rows for n in range(1, len(r.ids))})
    assert [len(path) - 1 for path in paths] == tree.positions.tolist()
    for source, target, owner in zip(tree.sources, tree.targets, tree.owners, strict=True):
        assert (*paths[source], target) == tuple(rows[owner].ids[: len(paths[source]) + 1])


def test_rows_are_trimmed_before_they_are_sorted():
    # Untrimmed, the short row would sort between the other two and part them.
    rows = [row([5, 6, 7, 3, 9]), row([5, 6, 7, 4, 9], ".T..."), row([5, 6, 7, 5, 9])]
    assert len(Tree.grow(walk(rows)).tokens) == 5


def test_the_share_saved_counts_every_token_of_the_rows():
    assert share_saved([[row([5, 6, 7, 8, 9], "...T.")] * 2]) == 1 - 3 / 10


@given(ROWS, st.integers(8, 30), st.integers(8, 30))
def test_micro_batches_keep_to_their_limit_and_lose_no_row(rows, nodes, targets):
    branches = walk(rows)
    parts = list(cut(branches, Size(nodes, targets), enough=1000))
    assert [branch for part, _ in parts for branch in part] == branches
    for part, size in parts:
        tree = Tree.grow(part)
        assert (size.nodes, size.targets) == (len(tree.tokens), len(tree.targets))
        assert Size(nodes, targets).holds(size)


def test_a_long_shared_prefix_is_not_cut_for_speed():
    assert len(list(cut(walk(chats(30, prompt=200)), Size(10_000, 10_000), enough=100))) == 1


@given(st.lists(st.builds(Size, *[st.integers(1, 9000)] * 4), min_size=1, max_size=60))
def test_at_most_eight_shapes_hold_every_size_and_any_row(sizes):
    shapes = choose_shapes(sizes, least=Size(700, 700, 0, 1))
    assert len(shapes) <= 8
    assert all(any(shape.holds(size) for shape in shapes) for size in sizes)
    assert all(shapes[-1].holds(size) for size in [*shapes, Size(700, 700, 0, 1)])


def test_shapes_go_where_the_sizes_are():
    common = [Size(1000 * n, 10) for n in range(1, 8)]
    shapes = choose_shapes([*common * 50, Size(500, 10), Size(2500, 10)], least=Size(10, 10))
    assert shapes == [aligned(size) for size in common]


def test_gathered_keys_are_not_kept_for_the_backward_pass():
    path = fast_path(*subject())
    weights = list(path.model.parameters())
    short, long = (
        kept_for_backward(lambda n=n: path._forward_only(n), weights) for n in (256, 2048)
    )
    assert long < 8.3 * short  # keys gathered for each block would grow with the square
