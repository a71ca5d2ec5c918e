"""Checks on trained tensors: they get a gradient, they move as asked, and they are saved."""

from collections.abc import Iterator

import numpy as np

from truetune.doctor.agreement import Arrays, loss_gap
from truetune.findings import Finding

MOST_LOST = 0.5


def check_gradients(gradients: Arrays, fix: str) -> Iterator[Finding]:
    if silent := [name for name, gradient in gradients.items() if not gradient.any()]:
        yield Finding(
            code="no-gradient",
            severity="error",
            message=f"{len(silent):,} of the {len(gradients):,} trained tensors get no gradient, "
            "so they would never learn.",
            evidence={"tensors": silent[:5]},
            fix=fix,
            confirmed=True,
        )


def strays(old: np.ndarray, moved: np.ndarray, asked: np.ndarray, spacing: float) -> np.ndarray:
    """Weights whose movement differs from what was asked by more than rounding."""
    rounding = 4 * spacing * (np.abs(old) + np.abs(asked))
    return np.abs(moved - asked) > rounding + 0.01 * np.abs(asked)


def share_lost(moved: Arrays, asked: Arrays) -> float:
    """Signed, since stochastic rounding makes up in a few weights what it loses in the rest."""
    names = moved.keys() & asked.keys()
    lost = sum(((asked[name] - moved[name]) * np.sign(asked[name])).sum() for name in names)
    wanted = sum(np.abs(asked[name]).sum() for name in names)
    return float(lost / wanted) if wanted else 0.0


def check_movement(
    before: Arrays, after: Arrays, asked: Arrays, step: int, spacing: float = 2**-23
) -> Iterator[Finding]:
    """`before` and `after` are read from the model, and `asked` from the optimiser's state.

    `spacing` is that between the values that a weight can take, relative to its size.
    """
    moved = {name: after[name] - old for name, old in before.items() if name in asked}
    astray = [
        name
        for name, old in before.items()
        if name not in asked or strays(old, moved[name], asked[name], spacing).any()
    ]
    if astray:
        yield Finding(
            code="weights-not-updated",
            severity="error",
            message=f"At step {step}, {len(astray):,} of the {len(before):,} trained tensors did "
            "not move by what the optimiser asked.",
            evidence={"step": step, "tensors": astray[:5]},
            fix="Try --engine plain or another --device, and report this fault with config.yaml.",
            confirmed=True,
        )
    elif (lost := share_lost(moved, asked)) > MOST_LOST:
        yield Finding(
            code="updates-lost",
            severity="error",
            message=f"At step {step}, {lost:.0%} of the update was too small to change "
            "the weights, and was rounded away.",
            evidence={"step": step, "share_lost": lost},
            fix="Raise --lr.",
            confirmed=True,
        )


def check_saved(
    trained: tuple[np.ndarray, Arrays], loaded: tuple[np.ndarray, Arrays], allowed: float
) -> Iterator[Finding]:
    """Each side is some targets' losses and a sample of every trained tensor."""
    gap = loss_gap(loaded[0], trained[0])
    # The stock libraries load a head in the base model's precision.
    changed = [
        name
        for name, kept in trained[1].items()
        if name not in loaded[1] or not np.allclose(loaded[1][name], kept, rtol=2**-8, atol=1e-7)
    ]
    if changed or gap > allowed:
        yield Finding(
            code="saved-model-differs",
            severity="error",
            message="Loaded afresh, the saved model is not the trained one: "
            f"{len(changed):,} tensors differ, and a target's loss by {gap:.2g}.",
            evidence={"loss_gap": gap, "allowed": allowed, "tensors": changed[:5]},
            fix="Do not use this model. Check the disk and that the base model has not changed.",
            confirmed=True,
        )
