"""The layout for one device."""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.rows import Row
from truetune.engine import (
    heap,
    loading,
    memory,
    paths,
    perturbation,
    routes,
    state_files,
    suspects,
    trainable,
    widening,
)
from truetune.engine.fast import Accelerators, FastPath
from truetune.engine.folding import Folding
from truetune.engine.layout import Arrays, Measurement, Movement, Outcome, Reading, Route, Unfit
from truetune.engine.lean_optimizer import LeanOptimizer
from truetune.engine.machine import Machine
from truetune.engine.optimizer import AdamW, Optimizer
from truetune.engine.overrides import attention_named
from truetune.engine.paths import Losses, Workload
from truetune.engine.plain import PlainPath, QuickerPlainPath
from truetune.engine.predictor import Predictor
from truetune.engine.samples import projections, samples
from truetune.engine.stand_ins import StandIns
from truetune.engine.subject import Needs, Subject, load_subject
from truetune.findings import Stopped
from truetune.options import Options
from truetune.progress import Choice

# The plan is an estimate, and allocators fragment.
USABLE_SHARE = 0.94
USABLE_SHARE_OF_HOST = 0.55
"""For activations: malloc keeps much of what they free, and running out kills the process."""
PROOF_WEIGHT = 1 / 8
"""Of each target in a proof: about what loss scaling gives, so fp16 gradients stay in range."""
SHRINK_AFTER_OVERFLOW, TRIES_TO_FIT = 0.85, 5


class OneDevice:
    """Also one rank of a mesh, whose layouts override the small private methods."""

    _tries_to_fit = TRIES_TO_FIT
    _reuses_heap = True

    def __init__(self, name: str, needs: Needs, options: Options, machine: Machine) -> None:
        self.machine, self.precision = machine, machine.precision
        self.runs_ahead = machine.device.type == "cuda"
        self._cleanup = ExitStack()
        free = self._free_memory()
        self._budget = min(free, options.max_memory or free)
        self._longest, self._options = needs.longest, options
        # 8-bit layers also round their inputs, by the outliers of the whole micro-batch.
        self.rounding = "bf16" if options.quantize == "8bit" else machine.precision
        self.widened = list(options.fp32_modules or ())
        try:
            self._cleanup.enter_context(machine.capped(options.max_memory))
            torch.manual_seed(options.seed)
            self._subject: Subject = self._load(name, needs)
            if machine.device.type == "cpu" and self._reuses_heap:
                self._cleanup.enter_context(heap.reused())
            self._layers = self._subject.found.layers
            self._optimizer = self._new_optimizer(
                weight_decay=options.weight_decay,
                max_grad_norm=options.max_grad_norm,
                scales_loss=machine.precision == "fp16",
            )
            self._cleanup.enter_context(self._widening(self._model, self.widened))
        except BaseException as error:
            self._cleanup.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise self._overflow(error) from None
            raise
        self.obstacle = self._subject.found.obstacle
        self._plain = PlainPath(self._model, self._subject.found, machine)
        self._path: paths.Path = self._plain

    def _free_memory(self) -> int:
        return self.machine.free_memory()

    def _load(self, name: str, needs: Needs) -> Subject:
        return load_subject(name, needs, self._options, self.machine, self._budget)

    def _new_optimizer(self, **settings: Any) -> Optimizer:
        kind = LeanOptimizer if self._options.optimizer == "adamw-8bit" else AdamW
        return kind(trainable.trained(self._subject.model), **settings)

    def _state_bytes(self) -> int:
        return memory.bytes_of([*self._model.parameters(), *self._optimizer.tensors()])

    def _losses(self, path: paths.Path, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        return path.losses(rows, weight)

    @property
    def _model(self) -> Any:
        return loading.unwrapped(self._subject.model)

    def choices(self) -> list[Choice]:
        plan = self._path.plan
        why = f"expected peak {plan.peak / memory.GIB:.1f} of {self._budget / memory.GIB:.1f} GiB"
        choices = [*self._subject.choices, *self._path.choices()]
        choices.append(Choice("micro-batch", f"up to {plan.tokens:,} tokens", why))
        if plan.checkpointed:
            layers = f"{plan.checkpointed} of {len(self._path.layers)} layers"
            choices.append(Choice("checkpointing", layers, "the longest row fits no other way"))
        return choices

    def fast_routes(self, workload: Workload) -> Iterator[Route]:
        for using in routes.quick_to_start(self._folding, self._subject.found, self.machine):
            yield self._fast_route(using, workload)

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        if isinstance(self._path, FastPath):
            for using in routes.tuned(self._path, workload):
                yield self._fast_route(using, workload)
        elif (stand_ins := StandIns(self._model, self.machine, self._folding)).name:
            path = partial(QuickerPlainPath, stand_ins=stand_ins)
            yield Route(stand_ins.name, partial(self._try, path, workload, optional=True))

    def plain_route(self, workload: Workload) -> Route:
        return Route("the plain path", lambda: self._take(self._plain, workload))

    @cached_property
    def _folding(self) -> Folding:
        return Folding(self._model, self._subject.found.groups)

    def _fast_route(self, using: Accelerators, workload: Workload) -> Route:
        path = partial(FastPath, using=using)
        return Route(using.name, partial(self._try, path, workload, optional=using.graphed))

    def _try(self, path: Callable[..., paths.Path], workload: Workload, optional: bool) -> None:
        """A path that is `optional` only speeds up one that is known to fit."""
        try:
            self._take(path(self._model, self._subject.found, self.machine), workload)
        except Stopped:
            if not optional:
                raise
            raise Unfit("it needs more memory than there is") from None
        except Exception as error:  # an unforeseen model or card can fail in any way
            raise Unfit(f"{type(error).__name__}: {str(error).strip()[:300]}") from error

    def _take(self, path: paths.Path, workload: Workload) -> None:
        self._path.release()
        self._path = path
        state = self._state_bytes()
        spare = USABLE_SHARE * self._budget - state
        if self.machine.device.type == "cpu" and self._options.max_memory is None:
            spare *= USABLE_SHARE_OF_HOST
        for _ in range(self._tries_to_fit):
            try:
                return path.prepare(workload, int(state + spare), state)
            except torch.OutOfMemoryError:
                spare = SHRINK_AFTER_OVERFLOW * min(spare, max(path.plan.peak - state, 0) or spare)
            self._free()
        raise self._overflow()

    def _overflow(self, error: BaseException | None = None) -> Stopped:
        if error:  # its frames hold the activations, and a notebook would keep them
            traceback.clear_frames(error.__traceback__)
        return memory.does_not_fit(None, self._budget, self._longest)

    def _overflow_in_a_step(self, error: Exception) -> Exception:
        return self._overflow(error)

    def step(self, rows: Sequence[Row], lr: float) -> Callable[[], Outcome]:
        count = sum(len(row.target_positions) for row in rows)
        self._optimizer.zero()
        try:
            losses = self._losses(self._path, rows, self._optimizer.loss_scale / count)
        except torch.OutOfMemoryError as error:
            raise self._overflow_in_a_step(error) from None
        report = torch.stack(self._optimizer.step(lr, losses.values.sum()))
        fetch = self.machine.fetch(torch.cat([report, losses.values]))

        def outcome() -> Outcome:
            (norm, skipped), values = np.split(fetch(), [2])
            by_row = np.bincount(losses.owners, values, len(rows))
            return Outcome(float(by_row.sum() / count), float(norm), bool(skipped), by_row)

        return outcome

    def watched_step(self, rows: Sequence[Row], lr: float) -> tuple[Outcome, Movement | None]:
        before = self.weights()
        outcome = self.step(rows, lr)()
        if outcome.skipped:
            return outcome, None
        return outcome, Movement(
            before, self.weights(), self._optimizer.asked(before, lr), self._optimizer.spacing
        )

    def evaluate(self, rows: Sequence[Row]) -> np.ndarray:
        return self.measure(rows, "chosen", gradients=False).losses

    def measure(self, rows: Sequence[Row], reading: Reading, gradients: bool) -> Measurement:
        weight = torch.full((), PROOF_WEIGHT, device=self.machine.device) if gradients else None
        self._optimizer.zero()
        with self._without_dropout():
            losses = self._read(rows, reading, weight).in_row_order()
        return Measurement(losses, self._projected_gradients() if gradients else {})

    def _projected_gradients(self) -> Arrays:
        parameters = trainable.trained(self._subject.model)
        return projections({name: p.grad for name, p in parameters.items()})

    def _read(self, rows: Sequence[Row], reading: Reading, weight: Tensor | None) -> Losses:
        if reading == "chosen":
            return self._losses(self._path, rows, weight)
        self._path.release()
        other = reading == "plain-otherwise"
        reference = PlainPath(self._model, self._subject.found, self.machine)
        # This comes before any memory plan, so on a card it keeps as little as it can.
        checkpointed = len(self._layers) if self.runs_ahead else self._path.plan.checkpointed
        reference.plan = memory.Plan(1 if other else 512, checkpointed)
        try:
            with attention_named(self._model, "eager") if other else nullcontext():
                return self._losses(reference, rows, weight)
        except torch.OutOfMemoryError as error:
            raise self._overflow(error) from None

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        # A model without dropout stays in training mode, so that it is compiled only once.
        if self._subject.found.random:
            self._model.eval()
        try:
            yield
        finally:
            self._model.train()

    def perturbed(self) -> AbstractContextManager[None]:
        return perturbation.perturbed(self._model)

    @contextmanager
    def trial(self) -> Iterator[None]:
        originals = {
            p: p.detach().to("cpu", copy=True) for p in self._optimizer.parameters.values()
        }
        try:
            yield
        finally:
            for parameter, original in originals.items():
                parameter.data.copy_(original)
            self._optimizer.reset()

    def blame(self, rows: Sequence[Row]) -> tuple[str, list[int]]:
        self._path.release()
        self._plain.plan = memory.Plan(1, checkpointed=len(self._plain.layers))
        weight = self._optimizer.loss_scale / sum(len(row.target_positions) for row in rows)
        return suspects.first_bad_module(self._plain, rows, weight)

    def widen(self, module: str) -> bool:
        more = widening.to_widen(self._model, self._layers, module, self.widened)
        self._cleanup.enter_context(self._widening(self._model, more))
        self.widened += more
        return bool(more)

    def _widening(self, model: Any, names: list[str]) -> AbstractContextManager[None]:
        return widening.widened(model, self._layers, names)

    def weights(self) -> Arrays:
        return samples(trainable.trained(self._subject.model))

    def memory_plan(self) -> dict[str, int]:
        return {"budget": self._budget, "peak": self._path.plan.peak}

    def follow(self, plan: dict[str, int]) -> None:
        if plan["peak"] <= self._budget:  # the plan follows from the budget and the rows
            self._budget = plan["budget"]

    def save(self, folder: Path, weights_only: bool = False) -> None:
        state_files.save(folder, self._optimizer, self.machine, weights_only)

    def restore(self, folder: Path, weights_only: bool = False) -> None:
        state_files.restore(folder, self._optimizer, self.machine, weights_only)

    @contextmanager
    def lent(self, stop_token_ids: list[int]) -> Iterator[Predictor]:
        """The model as it is, to generate with."""
        self._path.release()
        predictor = Predictor(self._subject.model, self.machine, stop_token_ids)
        predictor.keep_stock()
        try:
            yield predictor
        finally:
            predictor.let_go()
            self._subject.model.train()

    def save_model(self, folder: Path, stop_token_ids: list[int]) -> None:
        loading.save(self._subject.model, folder, stop_token_ids, self._subject.resized)

    def reload(self, folder: Path, rows: Sequence[Row]) -> tuple[np.ndarray, Arrays]:
        found, dtype = self._subject.found, self._subject.dtype
        names, attention = list(self._optimizer.parameters), self._model.config._attn_implementation
        self.close()
        model, loaded = self._load_saved(folder, dtype, attention)
        # As `measure` has it: on a CPU, 8-bit layers round their inputs only outside training.
        model.train(not found.random)
        plain = PlainPath(loading.unwrapped(model), found, self.machine)
        plain.plan = memory.Plan(tokens=512)
        weights = samples({name: loaded[name] for name in names if name in loaded})
        with self._widening(plain.model, self.widened):
            return plain.losses(rows, None).in_row_order(), weights

    def _load_saved(
        self, folder: Path, dtype: torch.dtype, attention: str
    ) -> tuple[Any, dict[str, Tensor]]:
        how = self._options.quantize, self._options.trust_remote_code
        model = loading.load_saved(folder, self.machine.device, dtype, attention, *how)
        return model, dict(model.named_parameters())

    def close(self) -> None:
        if "_path" in vars(self):
            self._path.release()
            memory.empty([*self._model.parameters(), *self._optimizer.tensors()])
        if "_folding" in vars(self):
            memory.empty(self._folding.tensors())
        for name in ("_subject", "_optimizer", "_plain", "_path", "_folding"):
            vars(self).pop(name, None)
        self._cleanup.close()
        self._free()

    def _free(self) -> None:
        gc.collect()
        if self.machine.device.type == "cuda":
            torch.cuda.empty_cache()
