"""The transformers Trainer, and so TRL's: a PyTorch loop that says what its user meant."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from truetune.doctor.adapters.pytorch import surroundings
from truetune.doctor.adapters.pytorch.fixes import TRAINER
from truetune.doctor.adapters.pytorch.hooks import Hooks
from truetune.doctor.adapters.pytorch.recorder import Recorder
from truetune.doctor.evidence import Resumed
from truetune.doctor.session import Watch
from truetune.findings import Stopped, UsageError


def install(watch: Watch) -> None:
    watch.patch(Trainer, "train", lambda train: _watched(watch, train))


def attach(watch: Watch, objects: tuple[Any, ...], tokenizer: Any) -> Watch | None:
    if len(objects) != 1 or not isinstance(trainer := objects[0], Trainer):
        return None
    if tokenizer is not None:
        raise UsageError("Give the tokenizer to the Trainer, as processing_class, not to watch.")
    train = _watched(watch, type(trainer).train)
    watch.patch(trainer, "train", lambda _: functools.partial(train, trainer))
    return watch


def _watched(watch: Watch, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        listener = Listener(watch, trainer)
        with watch.shield():
            trainer.remove_callback(Listener)
            trainer.add_callback(listener)
            watch.on_close(functools.partial(_remove_listener, weakref.ref(trainer)))
        try:
            result = original(trainer, *args, **kwargs)
        except BaseException as error:
            listener.finish(error)
            raise
        listener.finish(None)
        return result

    return train


def _remove_listener(reference: weakref.ref[Any]) -> None:
    if trainer := reference():
        trainer.pop_callback(Listener)


class Listener(TrainerCallback):
    def __init__(self, watch: Watch, trainer: Any) -> None:
        self._watch, self._trainer = watch, trainer
        self._recorder: Recorder | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        with self._watch.shield():
            trainer = self._trainer
            self._recorder = recorder = adopt(self._watch, trainer, trainer.model_wrapped)
            if done := state.global_step:
                recorder.first_number = done + 1
                adaptive = "betas" in trainer.optimizer.defaults
                recorder.subject.setup.resumed = Resumed(
                    run=done,
                    optimizer=surroundings.steps_taken(trainer.optimizer.state)
                    if adaptive
                    else None,
                    schedule=getattr(trainer.lr_scheduler, "last_epoch", None),
                    data=0 if args.ignore_data_skip and state.epoch % 1 else None,
                )

    def on_step_end(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        if self._recorder:
            with self._watch.shield():
                self._recorder.end_step()

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any, **details: Any
    ) -> None:
        if not self._recorder:
            return
        with self._watch.shield():
            self._recorder.outbox.flush()
            losses = [value for name, value in metrics.items() if name.endswith("_loss")]
            if losses:
                self._recorder.doctor.evaluated([], metrics.get("eval_loss", losses[0]))
            elif not self._trainer.compute_metrics:
                self._recorder.doctor.evaluated_without_loss()

    def finish(self, error: BaseException | None) -> None:
        state = self._trainer.state
        try:
            with self._watch.shield():
                if self._recorder:
                    self._recorder.saves.routine = False
                    self._recorder.finish(error, state.global_step >= state.max_steps)
        except Stopped:
            if error is None:
                raise
        finally:
            self._watch.report()


def adopt(watch: Watch, trainer: Any, model: torch.nn.Module, alone: bool = False) -> Recorder:
    args = trainer.args
    known = [trainer.processing_class, trainer.data_collator, trainer.train_dataset]
    recorder = Hooks.of(watch).adopt(model, [*known, trainer.lr_scheduler, trainer.optimizer])
    recorder.infers, recorder.outbox.alone, recorder.subject.fixes = False, alone, TRAINER
    recorder.prepare()
    setup = recorder.subject.setup
    if args.fp16 or args.bf16:
        script = {"the script": "fp16" if args.fp16 else "bf16"}
        setup.asked_precisions = {**setup.asked_precisions, **script}
    setup.log_hides_nan = args.logging_nan_inf_filter
    setup.max_length = (
        None if getattr(args, "packing", False) else getattr(args, "max_length", None)
    )
    setup.label_smoothing = args.label_smoothing_factor
    setup.answers_only = surroundings.masks_prompts(trainer.train_dataset) or any(
        getattr(args, name, False) for name in ("completion_only_loss", "assistant_only_loss")
    )
    if hasattr(args, "beta"):  # TRL's preference and policy losses
        setup.loss, setup.generates = "custom", hasattr(args, "num_generations")
    setup.compares = "Preference" in type(trainer.data_collator).__name__
    items = list(surroundings.items_of(trainer.train_dataset))
    own_order = type(trainer)._get_train_sampler is not Trainer._get_train_sampler
    own_order |= type(trainer).get_train_dataloader is not Trainer.get_train_dataloader
    sequential = getattr(args, "train_sampling_strategy", "") == "sequential"
    setup.shuffled = bool(items) and not (own_order or sequential)
    setup.rows = len(trainer.train_dataset) if items else None
    recorder.doctor.previewed(list(surroundings.batches_of(items)))
    held_out = trainer.eval_dataset
    sets = [
        list(surroundings.batches_of(surroundings.items_of(rows), setup.task))
        for rows in (held_out.values() if isinstance(held_out, dict) else [held_out])
    ]
    for batches in filter(None, sets):
        recorder.doctor.evaluated(batches)
    if any(sets) or setup.task == "classify":
        recorder.doctor.read_data(list(surroundings.batches_of(items, setup.task)), *sets)
    return recorder
