"""Runs a step's forward pass apart from the step, to see what its loss scores, and how."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from truetune.doctor.adapters.arrays import FEW_OUTPUTS, precision_of
from truetune.doctor.adapters.jax.places import Places
from truetune.doctor.adapters.jax.program import Program
from truetune.doctor.adapters.slips import SLIPS


class Probe:
    """For one shape of the arguments. Its methods take the step's flattened arguments."""

    def __init__(
        self, step: Callable[[list[Any]], Any], leaves: list[Any], traced: list[int], places: Places
    ) -> None:
        """`traced` are the places of the arguments that are not static."""

        def flat(*values: Any) -> Any:
            given = dict(zip(traced, values, strict=True))
            return jax.tree.leaves(step([given.get(*each) for each in enumerate(leaves)]))

        program = Program(
            jax.make_jaxpr(flat)(*(leaves[at] for at in traced)),
            places.loss,
            traced.index(places.batch["ids"]),
            map(traced.index, places.rows),
            map(traced.index, places.weights.values()),
        )
        head = program.head()
        logits = program.logits(head)
        rows, length = leaves[places.batch["ids"]].shape
        self.classes: int = logits.aval.shape[-1]
        positions = logits.aval.size // (rows * self.classes)
        self._shape = (rows, positions) if positions > 1 or length == 2 else (rows,)
        self.precision = precision_of(head.invars[0].aval.dtype)
        self.used = [traced[place] for place in program.used]
        lookups = program.lookups(logits) if len(self._shape) == 2 else []
        self._tokens = lookups if len(lookups) == 1 else []
        self.reads_tokens = bool(self._tokens)
        """The model reads one sequence of the tokens that it predicts, as a decoder does."""
        self.wrong_axis = self.reads_tokens and program.normalises_another_axis(logits)
        self._read = program.function([], self._tokens)
        self._logits = program.function(self._tokens, [logits])
        self._loss = program.function([logits], [program.loss])
        self._look = jax.jit(self._looked)

    def look(self, leaves: Sequence[Any], tokens: Any = None) -> dict[str, Any]:
        """With `tokens`, the model reads those."""
        used = [leaves[place] for place in self.used]
        # One compiled program serves both cases.
        other = np.zeros(self._shape, "int32") if tokens is None else np.asarray(tokens, "int32")
        return jax.block_until_ready(self._look(used, other, tokens is not None))

    def _looked(self, used: list[Any], other: Any, replaced: Any) -> dict[str, Any]:
        tokens = self._read(*used)
        for own in tokens:
            # Under explicit sharding, a gather's indices have a mesh of their own.
            with jax.sharding.use_abstract_mesh(jax.typeof(own).sharding.mesh):
                given = other.reshape(own.shape).astype(own.dtype)
                tokens = [jnp.where(replaced, given, own)]
        (logits,) = self._logits(*used, *tokens)

        def loss_of(logits: Any) -> Any:
            return self._loss(*used, logits)[0]

        def shaped(array: Any) -> Any:
            return array.reshape(*self._shape, self.classes).astype(jnp.float32)

        # At even logits a cross-entropy's gradient is weight * (1 / classes - label's one-hot),
        # however well the model already knows the label.
        pull = shaped(jax.grad(loss_of)(jnp.zeros_like(logits)))
        pull = pull.mean(-1, keepdims=True) - pull
        labels = (jnp.abs(pull) if self.classes > 2 else pull).argmax(-1)
        is_label = jnp.arange(self.classes) == labels[..., None]

        def picked(array: Any) -> Any:
            return jnp.where(is_label, array, 0).sum(-1)

        scores = shaped(logits)
        # The rest of the gradient is even, unless the targets are no single classes.
        rest = jnp.abs(pull + picked(pull)[..., None] / (self.classes - 1))
        return {
            "tokens": tokens[0] if tokens else None,
            "outputs": scores[..., :FEW_OUTPUTS],
            "loss": loss_of(logits),
            "labels": labels,
            "weights": picked(pull) / (1 - 1 / self.classes),
            "rest": jnp.where(is_label, 0, rest).max(-1),
            "losses": -picked(jax.nn.log_softmax(scores)),
            "mistakes": {words: -picked(slip(jax.nn, scores)) for words, slip in SLIPS.items()},
        }
