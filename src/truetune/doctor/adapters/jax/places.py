"""Finds the parts of a training step among its arguments and results, whatever their order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

IDS = ("input_ids", "token_ids", "input_tokens", "tokens", "inputs", "ids", "x")
LABELS = ("labels", "label", "target_tokens", "targets", "y")
ATTENDED = ("attention_mask", "padding_mask", "mask")
COUNTED = ("loss_mask", "loss_masks", "loss_weights", "weights")
POSITIONS = ("position_ids", "positions")
RATES = ("learning_rate", "lr")
Path = tuple[Any, ...]


def _word(key: Any) -> str:
    """A dict's key, an attribute's name or a sequence's index."""
    return jax.tree_util.keystr((key,), simple=True)


def parts(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The tree and all that is in it, each part before its own parts."""
    yield path, tree
    children, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf=lambda part: part is not tree)
    for keys, child in children:
        if keys:
            yield from parts(child, (*path, *keys))


def is_optax_state(part: Any) -> bool:
    return type(part).__module__.startswith("optax.")


def is_real(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_whole(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and (
        jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool
    )


@dataclass(frozen=True)
class Leaf:
    place: int
    """Among the flattened leaves."""
    words: tuple[str, ...]
    shape: tuple[int, ...]
    value: Any
    in_optimizer: bool


def _leaves(tree: Any) -> list[Leaf]:
    states = [path for path, part in parts(tree) if is_optax_state(part)]
    return [
        Leaf(
            place,
            tuple(map(_word, path)),
            np.shape(leaf) if hasattr(leaf, "dtype") else (),
            leaf,
            any(path[: len(state)] == state for state in states),
        )
        for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree))
    ]


@dataclass(frozen=True)
class Places:
    """Where each thing lies among the flattened arguments, or the flattened results."""

    weights: dict[str, int]
    new_weights: dict[str, int]
    new_means: dict[str, int]
    """Adam's running mean of each gradient."""
    carried: dict[int, int]
    """From each weight, trained or not, to the result that takes its place."""
    batch: dict[str, int]
    rows: list[int]
    """All that has a value for each of the batch's rows, whatever its name."""
    loss: int
    lr: int | None
    grad_norm: int | None
    updates: int | None
    """optax's count of them."""
    accumulates: bool


def find_places(arguments: Mapping[str, Any], results: Any) -> Places | None:
    """None if this is no training step. `results` need only have shapes and types.

    The weights are what comes back under the same names and in the same shapes, and the batch is
    what does not come back.
    """
    given, returned = _leaves(dict(arguments)), _leaves((results,))
    scalars = [leaf for leaf in returned if is_real(leaf.value) and not leaf.shape]
    figures = [leaf for leaf in scalars if not leaf.in_optimizer]
    loss = _named(figures, ("loss", "train_loss", "total_loss")) or next(
        (leaf for leaf in figures if leaf.words[-1].isdigit()), None
    )
    weights, new_weights = _carried(given, returned)
    if loss is None or not weights:
        return None
    means = {
        name: leaf.place
        for leaf in returned
        if leaf.in_optimizer and "mu" in leaf.words
        for name in weights
        if _is_twin(given[weights[name]], leaf.shape, leaf.words[leaf.words.index("mu") + 1 :])
    }
    lr, norm = _named(scalars, RATES), _named(figures, ("grad_norm", "gradient_norm"))
    count = _named([leaf for leaf in returned if leaf.in_optimizer], ("count",))
    trained, batch = means or weights, _batch(given)
    return Places(
        weights={name: weights[name] for name in trained},
        new_weights={name: new_weights[name] for name in trained},
        new_means=means,
        carried={weights[name]: new_weights[name] for name in weights},
        batch=batch,
        rows=_rows(given, given[batch["ids"]]) if batch else [],
        loss=loss.place,
        lr=lr.place if lr else None,
        grad_norm=norm.place if norm else None,
        updates=count.place if count else None,
        accumulates=any("mini_step" in leaf.words for leaf in given),
    )


def _is_twin(leaf: Leaf, shape: tuple[int, ...], ending: tuple[str, ...]) -> bool:
    return leaf.shape == shape and leaf.words[len(leaf.words) - len(ending) :] == ending


def _carried(given: list[Leaf], returned: list[Leaf]) -> tuple[dict[str, int], dict[str, int]]:
    def kept(leaves: list[Leaf]) -> list[Leaf]:
        return [
            leaf for leaf in leaves if is_real(leaf.value) and leaf.shape and not leaf.in_optimizer
        ]

    free = {leaf.place: leaf for leaf in kept(returned)}
    before, after = {}, {}
    for leaf in kept(given):
        twins = (new for new in free.values() if _is_twin(new, leaf.shape, leaf.words[1:]))
        if twin := next(twins, None):
            name = "/".join(leaf.words)
            before[name], after[name] = leaf.place, free.pop(twin.place).place
    return before, after


def _named(leaves: list[Leaf], names: tuple[str, ...]) -> Leaf | None:
    return next((leaf for name in names for leaf in leaves if leaf.words[-1] == name), None)


def _batch(given: list[Leaf]) -> dict[str, int]:
    arrays = [leaf for leaf in given if leaf.shape and not leaf.in_optimizer]
    wholes = [leaf for leaf in arrays if _is_whole(leaf.value)]
    grids = [leaf for leaf in wholes if len(leaf.shape) == 2]
    if (ids := _named(grids, IDS) or _unnamed_ids(grids)) is None:
        return {}
    alike = [leaf for leaf in arrays if leaf.shape == ids.shape]
    found = {
        "ids": ids,
        "labels": _named(wholes, LABELS),
        "attended": _named(alike, ATTENDED),
        "counted": _named(alike, COUNTED),
        "positions": _named(alike, POSITIONS),
    }
    return {role: leaf.place for role, leaf in found.items() if leaf}


def _unnamed_ids(grids: list[Leaf]) -> Leaf | None:
    """The only array that could be them, or the first of a tuple such as (inputs, targets)."""
    others = (*LABELS, *ATTENDED, *COUNTED, *POSITIONS)
    free = [leaf for leaf in grids if leaf.words[-1] not in others and leaf.value.dtype != bool]
    return free[0] if free and (len(free) == 1 or free[0].words[-1] == "0") else None


def _rows(given: list[Leaf], ids: Leaf) -> list[int]:
    return [
        leaf.place
        for leaf in given
        if leaf.shape[:1] == ids.shape[:1]
        and (leaf.words[0] == ids.words[0] or leaf.shape == ids.shape or _is_label(leaf))
    ]


def _is_label(leaf: Leaf) -> bool:
    return len(leaf.shape) <= 2 and _is_whole(leaf.value)
