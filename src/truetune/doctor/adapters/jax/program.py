"""A traced step as one flat list of equations, in which the logits and the tokens can be found."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun

from truetune.doctor.adapters.jax.places import is_real
from truetune.doctor.evidence import Unable

CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
LOOPS = {"scan", "while", "shard_map"}
NO_LOGITS = (
    "no logits were found in the step: they may lie inside a scan, a shard_map or a fused loss"
)


class Program:
    """Only the equations that lead to the loss."""

    def __init__(
        self, traced: ClosedJaxpr, loss: int, ids: int, rows: Iterable[int], weights: Iterable[int]
    ) -> None:
        """`loss` is a place among the results, and the others among the inputs."""
        self._whole = traced.jaxpr
        self._constants: dict[Var, Any] = {}
        self._equations: list[Any] = []
        self.inputs: list[Var] = list(traced.jaxpr.invars)
        self.loss = self._inline(traced, self.inputs)[loss]
        self._equations = self._needed([self.loss])
        if any(equation.effects for equation in self._equations):
            raise Unable("the model has side effects, and so cannot be run again")
        read = {each for equation in self._equations for each in _operands(equation)}
        self.used = [place for place, each in enumerate(self.inputs) if each in read]
        self._ids: Any = self.inputs[ids]
        self._of_ids = self._reached([self._ids])
        self._of_weights = self._reached(self.inputs[place] for place in weights)
        self._of_batch = self._reached(self.inputs[place] for place in rows) - self._of_weights

    def function(self, given: Sequence[Var], wanted: Sequence[Var]) -> Callable[..., list[Any]]:
        """From the used inputs, then values in place of `given`, to the values of `wanted`."""
        part = self._whole.replace(
            constvars=list(self._constants),
            invars=[*(self.inputs[place] for place in self.used), *given],
            outvars=list(wanted),
            eqns=self._needed(wanted, given),
            effects=set(),
            debug_info=self._whole.debug_info._replace(arg_names=None, result_paths=None),
        )
        return jaxpr_as_fun(ClosedJaxpr(part, list(self._constants.values())))

    def head(self) -> Any:
        """The last matrix product that gives each row, or each of its positions, some scores."""
        rows, length = self._ids.aval.shape
        shapes = {(rows,), *(s for n in (length, length - 1) for s in ((rows, n), (rows * n,)))}
        for equation in reversed(self._products(self._equations)):
            *places, classes = (result := equation.outvars[0]).aval.shape
            fits = _squeezed(places) in map(_squeezed, shapes)
            if fits and classes > 1 and result in self._of_weights:
                return equation
        raise Unable(NO_LOGITS)

    def logits(self, head: Any) -> Any:
        """The head's result after any bias, cap or cast: the last of its size that the whole loss
        passes through, before it is normalised or meets the labels."""
        found = head.outvars[0]
        size, classes, live = found.aval.size, found.aval.shape[-1], {found}
        last_read = {v: at for at, each in enumerate(self._equations) for v in _operands(each)}
        for at, equation in enumerate(self._equations):
            if live.isdisjoint(operands := _operands(equation)):
                continue
            normalises = equation.primitive.name in ("reduce_max", "reduce_sum", "exp")
            if normalises or not self._of_batch.isdisjoint(operands):
                break
            live = {each for each in (*live, *equation.outvars) if last_read.get(each, 0) > at}
            only: Any = next(iter(live)).aval if len(live) == 1 else None
            if is_real(only) and only.size == size and only.shape[-1] == classes:
                (found,) = live
        if any(each.primitive.name in LOOPS for each in self._after(found)):
            raise Unable(NO_LOGITS)
        beside = self._products(self._needed([self.loss], [found]))
        if any(
            each.outvars[0].aval.shape[-1] == classes < each.outvars[0].aval.size for each in beside
        ):
            raise Unable("the loss reads more than one set of logits")
        return found

    def lookups(self, logits: Any) -> list[Var]:
        """The tokens with which an embedding table of the head's size is read, at each reading."""
        *places, classes = logits.aval.shape
        found = []
        for equation in self._needed([logits]):
            if equation.primitive.name == "gather":
                table = equation.invars[0].aval
                reads = is_real(table) and table.ndim == 2 and table.shape[0] == classes
            else:  # as a one-hot product
                same_size = equation.outvars[0].aval.size == logits.aval.size
                reads = equation.primitive.name == "eq" and same_size
            tokens: Any = self._of_ids.intersection(_operands(equation)) if reads else ()
            found += [each for each in tokens if each.aval.size == math.prod(places)]
        return found

    def normalises_another_axis(self, logits: Any) -> bool:
        """There is a softmax, and none that runs over the classes."""
        after, classes = self._after(logits), logits.aval.shape[-1]
        powers = {each.outvars[0] for each in after if each.primitive.name == "exp"}
        sums = [
            (each.invars[0].aval, each.outvars[0].aval)
            for each in after
            if each.primitive.name == "reduce_sum" and each.invars[0] in powers
        ]
        return bool(sums) and all(
            classes in terms.shape and terms.size != total.size * classes for terms, total in sums
        )

    def _products(self, equations: list[Any]) -> list[Any]:
        return [
            each
            for each in equations
            if each.primitive.name == "dot_general"
            and each.outvars[0] in self._of_ids
            and each.outvars[0].aval.ndim
        ]

    def _after(self, source: Var) -> list[Any]:
        reached = self._reached([source])
        return [each for each in self._equations if not reached.isdisjoint(_operands(each))]

    def _inline(self, called: Any, operands: Sequence[Any]) -> list[Any]:
        """Each call gets variables of its own, since one function may be called twice."""
        jaxpr = getattr(called, "jaxpr", called)
        names = dict(zip(jaxpr.invars, operands, strict=True))
        for name, value in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
            names[name] = Var(name.aval)
            self._constants[names[name]] = value

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [each if isinstance(each, Literal) else names[each] for each in atoms]

        for equation in jaxpr.eqns:
            given = renamed(equation.invars)
            if equation.primitive.name in CALLS:
                inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
                results = self._inline(inner, given)
            else:
                results = [Var(each.aval) for each in equation.outvars]
                self._equations.append(equation.replace(invars=given, outvars=results))
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    def _needed(self, wanted: Sequence[Any], given: Sequence[Var] = ()) -> list[Any]:
        needed, kept = {each for each in wanted if isinstance(each, Var)}, []
        for equation in reversed(self._equations):
            if any(each in needed and each not in given for each in equation.outvars):
                kept.append(equation)
                needed.update(_operands(equation))
        return kept[::-1]

    def _reached(self, sources: Iterable[Var]) -> set[Var]:
        reached = set(sources)
        for equation in self._equations:
            if not reached.isdisjoint(_operands(equation)):
                reached.update(equation.outvars)
        return reached


def _operands(equation: Any) -> list[Var]:
    return [each for each in equation.invars if isinstance(each, Var)]


def _squeezed(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)
