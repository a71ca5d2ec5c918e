"""Does the update go down the gradient, at about the rate? If not, which setting is in the way?"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from truetune.doctor.curve import LEARNT
from truetune.doctor.evidence import Setup, Step, Tensors
from truetune.findings import Finding

LASTING = 3
"""Examined updates in a row that must show a fault."""
DAMPED = 0.05
"""The share of its step that Adam takes, below which it hardly trains."""


class Descent:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._streaks: Counter[str] = Counter()

    def check(self, step: Step) -> Iterator[Finding]:
        tensors = step.tensors
        if tensors is None or step.skipped or not step.lr > 0 or not abs(step.loss) > LEARNT:
            return
        pushed = [name for name, slope in tensors.applied.items() if slope.any()]
        found = list(self._faults(tensors, pushed)) if pushed else []
        kinds = [finding.evidence["kind"] for finding in found]
        self._streaks = Counter({kind: self._streaks[kind] + 1 for kind in kinds})
        yield from (f for f in found if self._streaks[f.evidence["kind"]] >= LASTING)

    def _faults(self, tensors: Tensors, pushed: list[str]) -> Iterator[Finding]:
        settings = self._setup.optimizer
        moved = {name: tensors.after[name] - tensors.before[name] for name in pushed}
        shrinks = [_cosine(moved[name], -tensors.before[name]) > 0.7 for name in pushed]
        # A common decay outweighs small gradients too, and does so by design.
        if (decay := settings.get("weight_decay", 0)) > 1 and np.mean(shrinks) >= 1 / 3:
            message = (
                f"A weight decay of {decay:g} outweighs the gradient: in {sum(shrinks):,} of "
                f"{len(pushed):,} tensors, an update does little but shrink the weights."
            )
            yield setting("weight_decay", decay, message, "Use a weight decay of 0.1 or less.")
        inward = [_cosine(tensors.applied[name], tensors.before[name]) > 0.9 for name in pushed]
        if np.mean(inward) > 0.5:
            message = "A penalty on the weights' size is nearly all of the gradient."
            yield setting("penalty", 1, message, "Give the penalty a far smaller factor.")
        if (momentum := settings.get("momentum", 0)) >= 1:
            message = f"With a momentum of {momentum:g}, old gradients never fade from the update."
            yield setting("momentum", momentum, message, "Use a momentum below 1, such as 0.9.")
        first, second = settings.get("beta1", 0), settings.get("beta2", 1)
        if first**2 > second:
            message = (
                f"With betas of {first:g} and {second:g}, Adam forgets a gradient's size sooner "
                "than the gradient, so nothing bounds its step."
            )
            yield setting("betas", second, message, "Use betas of 0.9 and 0.999, in that order.")
        if eps := settings.get("eps"):
            yield from _check_damping(tensors, pushed, eps)
        climbs = [_cosine(moved[name], tensors.applied[name]) > 0.3 for name in pushed]
        if tensors.computed and not settings.get("maximize") and np.mean(climbs) > 0.9:
            message = "The optimiser moves the weights up the gradient, which raises the loss."
            yield setting("ascent", 1, message, "Subtract the update from the weights.")


def setting(name: str, value: float, message: str, fix: str) -> Finding:
    return Finding(
        code="optimizer-setting",
        severity="error",
        message=message,
        evidence={"kind": name, "value": value},
        fix=fix,
    )


def _check_damping(tensors: Tensors, pushed: list[str], eps: float) -> Iterator[Finding]:
    """Adam divides a gradient by its own size plus epsilon."""

    def size_in(gradients: list[np.ndarray]) -> float:
        return float(np.median([np.abs(each[each != 0]).mean() for each in gradients] or [0]))

    size = size_in([tensors.applied[name] for name in pushed])
    if not (share := size / (size + eps)) < DAMPED:
        return
    effect = f"so each update is {share:.1g} of what the learning rate asks"
    unclipped = size_in([each for each in tensors.computed.values() if each.any()])
    if eps > 1e-6:
        message = f"An epsilon of {eps:g} dwarfs gradients of about {size:.1g}, {effect}."
        yield setting("eps", eps, message, "Use an epsilon of 1e-8.")
    elif unclipped > eps:
        message = (
            f"Clipping shrinks the gradients from about {unclipped:.1g} to {size:.1g}, below "
            f"the optimiser's epsilon, {effect}."
        )
        yield setting("clipping", size / unclipped, message, "Clip to a norm of about 1.")


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-30))
