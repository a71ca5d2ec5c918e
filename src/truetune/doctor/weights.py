"""Checks on trained tensors: they get a gradient, they move as asked, and they are saved."""

from collections.abc import Iterator

import numpy as np

from truetune.doctor.agreement import Arrays, loss_gap
from truetune.findings import Finding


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


def check_movement(
    before: Arrays, after: Arrays, asked: Arrays, step: int, spacing: float = 2**-23
) -> Iterator[Finding]:
    """`before` and `after` are read from the model, and `asked` from the optimiser's state.

    `spacing` is that between the values that a weight can take, relative to its size.
    """
    astray, wanted, lost = [], 0.0, 0.0
    for name, old in before.items():
        if name not in asked:
            astray.append(name)
            continue
        moved, rounding = after[name] - old, 4 * spacing * (np.abs(old) + np.abs(asked[name]))
        if (np.abs(moved - asked[name]) > rounding + 0.01 * np.abs(asked[name])).any():
            astray.append(name)
        wanted += np.abs(asked[name]).sum()
        # Signed, since stochastic rounding makes up in a few weights what it loses in the rest.
        lost += ((asked[name] - moved) * np.sign(asked[name])).sum()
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
    elif lost > 0.5 * wanted:
        yield Finding(
            code="updates-lost",
            severity="error",
            message=f"At step {step}, {lost / wanted:.0%} of the update was too small to change "
            "the weights, and was rounded away.",
            evidence={"step": step, "share_lost": float(lost / wanted)},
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
