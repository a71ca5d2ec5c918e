"""Follows one model through calls, backward passes and updates, and reports them as steps."""

import math
import os
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truetune.doctor.adapters.pytorch import describe, forward, nesting, shards, surroundings
from truetune.doctor.adapters.pytorch.calls import Call
from truetune.doctor.adapters.pytorch.ending import ending_of, unfinished_calls
from truetune.doctor.adapters.pytorch.outbox import Outbox
from truetune.doctor.adapters.pytorch.pending import MOST_CALLS, Pending
from truetune.doctor.adapters.pytorch.restarts import Restarts
from truetune.doctor.adapters.pytorch.samples import Update, norm_of
from truetune.doctor.adapters.pytorch.sandbox import tensors_of
from truetune.doctor.adapters.pytorch.saves import Saves
from truetune.doctor.adapters.pytorch.subject import TorchSubject
from truetune.doctor.adapters.pytorch.surroundings import Surroundings
from truetune.doctor.session import Watch


class Recorder:
    def __init__(self, watch: Watch, outer: nn.Module, known: Sequence[Any]) -> None:
        self._watch, self.outer, self._known = watch, weakref.ref(outer), list(known)
        self._held: dict[str, Any] = {"model": outer}
        """What the last experiments need, after the script's own variables have gone."""
        self.subject = TorchSubject(describe.unwrapped(outer))
        self._setup = self.subject.setup
        self.doctor = watch.examine(self.subject)
        self.outbox = Outbox(watch, self.doctor, self.subject)
        self.saves = Saves(watch, self.subject, self.outbox, self.end_step)
        self.infers = True
        """Whether evaluations and resuming must be inferred, since no Trainer tells of them."""
        self.steps, self.first_number = 0, 1
        self._around: Surroundings | None = None
        self._step: Pending | None = None
        self._call: Call | None = None
        self._scale: torch.Tensor | None = None
        self._clock, self._restarts = time.perf_counter(), Restarts()
        self._finished = self._labelled = self._clips_unseen = False
        self._names = describe.positional_names(self._model)
        # DDP copies its module's outputs. Other wrappers must be heard from outside.
        self._averaged = isinstance(outer, nn.parallel.DistributedDataParallel)
        heard: Any = outer.module if self._averaged else outer
        self._handles = forward.listen(watch, heard, self._called, self._returned)

    @property
    def _model(self) -> nn.Module:
        return self.subject.model

    @property
    def began(self) -> bool:
        return self._around is not None

    def let_go(self) -> None:
        """The script wants memory back, perhaps by deleting its model."""
        self.end_step()
        self._held = {}

    def prepare(self) -> Surroundings:
        """Once the script has set everything up, which is at the model's first call."""
        if self._around is None:
            outer = self.outer()  # `torch.compile`'s wrapper has no truth value
            self.subject.obstacle = describe.obstacle(self._model if outer is None else outer)
            self._around = around = Surroundings(self._known, self._model)
            describe.describe(self._setup, self._model, around.tokenizer)
            self._setup.records = around.records
            if (loader := around.loader()) is not None:
                self._held["loader"] = loader
                surroundings.describe_loader(self._setup, loader)
                if self.infers and self._setup.task in ("classify", "unknown"):
                    items = surroundings.plain_items(loader.dataset)
                    self.doctor.read_data(list(surroundings.batches_of(items, "classify")))
            if (asked := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("fp16", "bf16"):
                self._setup.asked_precisions = {"the launcher": asked}
            self._held["optimizers"] = around.optimizers()
            self._known = []
            self.outbox.join(describe.shares_rows(self._model))
            if shards.is_readable(self._model):
                self.subject.shards = shards.Shards(self._model, self._watch)
            elif self.subject.obstacle:
                self._watch.not_checked("The update of the weights", self.subject.obstacle)
            elif self._watch.leads:
                self.subject.keep_start()
        return self._around

    def before_backward(self, roots: Sequence[Any]) -> None:
        if self._finished or not (step := self._step):
            return
        if step.optimizers:
            step.backward_late = not step.passes
            return
        step.count_pass(first_step=not self.steps)
        for call in step.calls if step.detail else ():
            call.lighten(roots)
        if step.detail and not step.update:
            by_hand = self._setup.processes > 1 and not (self._averaged or self.subject.shards)
            step.update = self._new_update(by_hand)

    def after_backward(self, roots: Sequence[Any]) -> None:
        if self._finished or not (step := self._step) or step.optimizers:
            return
        if len(step.losses) < MOST_CALLS:
            total: Any = sum(root.detach().float().sum() for root in roots)
            step.losses.append(total if self._scale is None else total / self._scale)
        step.grad_norm = None
        if (step.update or self._clips_unseen) and not self.subject.obstacle:
            norm = norm_of(self._model.parameters())
            step.fresh_norm = norm if self._scale is None else norm / self._scale
        if step.detail:
            for call in step.calls:
                call.score(self._setup.task)
            if step.update:
                step.update.after_backward(self._scale_now())
        if step.passes > MOST_CALLS:  # no update is coming
            step.detail, step.update = False, None

    def scaled(self, scale: torch.Tensor) -> None:
        self._scale, self._setup.loss_scaling = scale, True

    def clipped(self, norm: torch.Tensor, limit: Any) -> None:
        partial = any(each.is_partial() for each in getattr(norm, "placements", ()))
        if self._step and not partial and self.subject.obstacle != describe.LAZY:
            self._step.clipped(shards.local(norm).detach(), limit)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._finished or not (step := self._step):
            return
        inner = getattr(optimizer, "grad_scale", None)  # a fused optimiser unscales by itself
        if step.grad_norm is None and not self.subject.obstacle:
            norm = norm_of(self._model.parameters())
            step.grad_norm = norm if inner is None else norm / inner
        if step.detail and not step.update and not step.passes:
            step.update = self._new_update(False)
            if step.update:
                step.update.after_backward(1.0)
        if step.update:
            step.update.before_update(1.0 if inner is None else float(inner))
        if self.infers and not self.subject.obstacle:
            self._restarts.before_update(optimizer)
        step.updating = True
        self._updating(step, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._finished and (step := self._step):
            step.updating = False
            if self.infers and not self.subject.obstacle:
                step.restarted |= self._restarts.after_update(optimizer)
            if step.update:
                step.update.after_update(optimizer)

    def scaler_stepped(self, optimizer: Optimizer) -> None:
        if not self._finished and (step := self._step) and optimizer not in step.optimizers:
            step.grad_norm, step.fresh_norm, step.update = torch.tensor(math.inf), None, None
            self._updating(step, optimizer)

    def end_step(self) -> None:
        """A step is over when something other than another optimiser follows its update."""
        if not (step := self._step) or not step.optimizers:
            return
        if step.updating:
            if not nesting.updates_under_way():  # an exception cut it short
                self._step = None
            return
        self._step, self._clock, began = None, time.perf_counter(), self._clock
        if not step.trained_on and not step.update:
            return  # the update of another model
        tensors = None
        if step.update:
            masters = self._setup.dtypes is None
            held = None if masters else set(map(id, tensors_of(*self.subject.optimizers)))
            whole = None if self.subject.shards else step.grad_norm
            tensors = step.update.tensors(
                None if whole is None else float(whole), held, step.passes
            )
            self._clips_unseen |= step.fresh_norm is not None and tensors.rescaled < 0.99
        self.steps += 1
        number = self.first_number + self.steps - 1
        self.outbox.put(step.taken(number, self._clock - began, tensors))
        self._clock = time.perf_counter()

    def finish(self, error: BaseException | None, complete: bool = True) -> None:
        if self._finished:
            return
        self._finished = True
        if self._around is None:
            return
        self.end_step()
        self.outbox.flush(last=True)
        left = self._step or Pending(False)
        if not self.steps and (left.passes or unfinished_calls(left, error)):
            self._learn_without_a_step(self._around, left, isinstance(error, Exception))
        ending = ending_of(self.subject, self._around, self.steps, left, error)
        if not self.steps and left.passes + left.discarded > 1 and self.subject.has_moved():
            self._watch.not_checked("The update", "no optimiser of PyTorch's moves the weights")
            ending = replace(ending, backward_passes=0)
        self._step = None
        try:
            if self._watch.leads:
                self.doctor.finish(ending if complete else replace(ending, complete=False))
        finally:
            self._held = {}
            self.subject.forget_start()

    def release(self, error: BaseException | None) -> None:
        self._handles.close()
        self.saves.stop()
        self.finish(error)

    def _called(self, args: Any, kwargs: Any) -> None:
        self._call = None
        if self._finished or nesting.in_backward():
            return
        self.end_step()
        if kwargs.get("past_key_values") is not None:
            return  # generation
        training = torch.is_grad_enabled()
        if not training and (self._model.training or self._around is None or not self.infers):
            return
        self.prepare()
        self._call = call = Call(self._names, args, kwargs)
        call.autocast = describe.autocast_dtype(self._model)
        if not training:
            return
        self.outbox.end_evaluation()
        if not self.steps:
            self._labelled = call.labelled
            self._setup.precision = describe.precision(self._model, call.autocast)
        if not self._step:
            detail = self.doctor.wants_detail(self.first_number + self.steps)
            opaque = self.subject.obstacle in (describe.LAZY, describe.DEEPSPEED)
            self._step = Pending(detail and not opaque)
        self._step.calls.append(call)
        call.training = self._model.training
        if self._step.detail and not self._step.dropout:
            self._step.dropout = describe.dropout_of(self._model)

    def _returned(self, args: Any, output: Any) -> None:
        call, self._call = self._call, None
        if call is None or self._finished:
            return
        detail = bool(self._step and self._step.detail and self._watch.leads)
        call.follow(output, self._setup.task, detail, self._scale_now)
        if self.subject.shards and (gathered := self.subject.shards.arithmetic):
            self._setup.precision = describe.PRECISIONS.get(gathered, "fp32")
        if self._setup.task == "unknown":
            self._setup.classes = call.width
        if not torch.is_grad_enabled() and call.labelled == self._labelled:
            self.outbox.evaluated(call)

    def _new_update(self, averaged_by_hand: bool) -> Update | None:
        if self.subject.obstacle and not self.subject.shards:
            return None
        named = {**self.subject.named_weights(), **self.subject.stowaways()}
        return Update(self._model, named, averaged_by_hand)

    def _scale_now(self) -> float:
        return 1.0 if self._scale is None else float(self._scale)

    def _updating(self, step: Pending, optimizer: Optimizer) -> None:
        self.subject.add_optimizer(optimizer)
        optimizers = self.subject.optimizers
        if "schedule" not in self._held or self._held["optimizers"] != optimizers:
            scheduler = self.prepare().scheduler(optimizers) or self.prepare().stray_schedulers()
            self._held |= {"model": self.outer(), "optimizers": optimizers, "schedule": scheduler}
        if step.detail:
            self._setup.optimizer = describe.settings_of(optimizers)
        if not self.steps:
            self.subject.note_dtypes(tried=True)
            if self.infers and not step.optimizers:
                self._setup.resumed = self.prepare().resumed(optimizer)
        step.stepped_by(optimizer)

    def _learn_without_a_step(self, around: Surroundings, left: Pending, crashed: bool) -> None:
        """What the first update would have shown, and the rows that a crash kept back."""
        for optimizer in around.optimizers()[:1]:
            self.subject.add_optimizer(optimizer)
        self.subject.note_dtypes(tried=left.passes > 0)
        if crashed and (loader := around.loader()) is not None:
            items = surroundings.items_of(loader.dataset)
            self.doctor.previewed(list(surroundings.batches_of(items)))
