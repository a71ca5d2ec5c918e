"""`check(trainer)`: a few of the Trainer's own steps, on stand-ins for all that they change."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from transformers.trainer import Trainer

from truetune.doctor.adapters.pytorch import describe, sandbox
from truetune.doctor.adapters.pytorch.calls import Call
from truetune.doctor.adapters.pytorch.recorder import Recorder
from truetune.doctor.adapters.trainer import adopt
from truetune.doctor.checks.updates import PATIENCE
from truetune.doctor.evidence import Unable
from truetune.doctor.session import Watch
from truetune.findings import UsageError
from truetune.progress import Report

TRIAL_BATCHES, PREVIEWED_BATCHES = 2, 64


def check(watch: Watch, trainer: Any) -> Report:
    if not isinstance(trainer, Trainer):
        raise UsageError(
            f"Cannot check {type(trainer).__name__} alone. Give a Trainer, or a model and data."
        )
    failure = None
    with sandbox.private_randomness(trainer.args.device), ExitStack() as stack:
        try:
            double = stack.enter_context(_double_of(trainer))
        except Unable as reason:
            watch.not_checked("A training step", str(reason))
            double = None
        recorder = adopt(watch, double or trainer, trainer.model, alone=True)
        try:
            batches = iter((double or copy.copy(trainer)).get_train_dataloader())
            if double:
                _rehearse(double, batches, recorder)
            calls = (Call((), (), each) for each in islice(batches, PREVIEWED_BATCHES))
            recorder.doctor.previewed([call.batch(recorder.subject.setup.task) for call in calls])
        except Exception as error:
            failure = error
        with watch.shield():
            recorder.finish(failure, complete=False)
        watch.close()
    if failure and watch.run.ok:
        raise failure  # `train` would fail so, and the doctor cannot say why
    return Report(findings=watch.findings, proofs=watch.run.proofs)


@contextmanager
def _double_of(trainer: Any) -> Iterator[Any]:
    accelerator, model = trainer.accelerator, trainer.model
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise Unable(describe.SHARDED)
    held = [p for g in getattr(trainer.optimizer, "param_groups", ()) for p in g["params"]]
    trained = {id(p): p for p in (*model.parameters(), *held) if p.requires_grad}
    sandbox.require_room(4 * sandbox.size_of(trained.values()), trainer.args.device)
    weights = {key: torch.nn.Parameter(p.detach().clone()) for key, p in trained.items()}
    double = copy.copy(trainer)
    double.accelerator = copy.copy(accelerator)
    double.accelerator.scaler = copy.deepcopy(accelerator.scaler)
    double.accelerator._dataloaders = []
    double._metrics = copy.deepcopy(getattr(trainer, "_metrics", None))  # TRL's running means
    double.lr_scheduler = None
    with sandbox.standing_in(model, dict(weights)):
        if trainer.optimizer is not None:
            inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            double.optimizer = sandbox.optimizer_like(inner, dict(weights))
        if trainer.args.gradient_checkpointing:
            model.gradient_checkpointing_enable(trainer.args.gradient_checkpointing_kwargs)
        try:
            yield double
        finally:
            if trainer.args.gradient_checkpointing and hasattr(model, "_require_grads_hook"):
                model.disable_input_require_grads()


def _rehearse(trainer: Any, batches: Iterator[Any], recorder: Recorder) -> None:
    args, scaler = trainer.args, trainer.accelerator.scaler
    optimizer = trainer.create_optimizer()
    peaks = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    for step in range(1, PATIENCE + 1):
        count = min(args.gradient_accumulation_steps, TRIAL_BATCHES)
        samples, targets = trainer.get_batch_samples(batches, count, args.device)
        if not samples:
            return
        trainer.current_gradient_accumulation_steps = len(samples)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak and peak * (min(step / 3, 1) if args.warmup_steps else 1)
        for inputs in samples:
            with trainer.accelerator.autocast():
                trainer.training_step(trainer.model, inputs, targets)
        if scaler:
            scaler.unscale_(optimizer)
        if args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), args.max_grad_norm)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        trainer.model.zero_grad()
        recorder.end_step()
