"""The few places at which PyTorch is patched. Each tells the recorder, and changes nothing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from truetune.doctor.adapters.pytorch.compiled import passed_by, shut_out, untraced
from truetune.doctor.adapters.pytorch.fixes import LOOP
from truetune.doctor.adapters.pytorch.nesting import in_backward, updates_under_way
from truetune.doctor.adapters.pytorch.recorder import Recorder
from truetune.doctor.adapters.pytorch.sandbox import experimenting, tensors_of
from truetune.doctor.checks.updates import PATIENCE, cut_off
from truetune.doctor.session import Watch


def is_foreign(module: torch.nn.Module) -> bool:
    """Keras' layers are modules too, and have an adapter of their own."""
    return any(kind.__module__.startswith("keras.") for kind in type(module).__mro__)


class Hooks:
    _by_watch: ClassVar[dict[Watch, Any]] = {}

    @classmethod
    def of(cls, watch: Watch) -> Self:
        if watch not in cls._by_watch:
            cls._by_watch[watch] = cls(watch)
        return cls._by_watch[watch]

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.recorder: Recorder | None = None
        self._call = torch.nn.Module.__call__
        self._passed_over: set[int] = set()
        self._latest_loader: Any = None
        self._scalers: set[Any] = set()
        self._empty_steps = self._passes = 0
        watch.patch(torch.autograd, "backward", self._wrap_backward)
        watch.patch(torch.nn.utils, "clip_grad_norm_", self._wrap_clip)
        watch.patch(torch.nn.utils, "clip_grads_with_norm_", self._wrap_clip_by)
        watch.patch(torch.amp.GradScaler, "step", self._wrap_scaler_step)
        watch.patch(torch.cuda, "empty_cache", self._wrap_empty_cache)
        watch.patch(torch.utils.data.DataLoader, "__iter__", self._wrap_iter)
        watch.on_close(register_optimizer_step_pre_hook(self._before_step).remove)
        watch.on_close(register_optimizer_step_post_hook(self._after_step).remove)
        watch.on_close(self._close)

    def adopt(self, model: torch.nn.Module, known: Sequence[Any] = ()) -> Recorder:
        """`known` are the user's objects, such as the tokenizer, that no search need find."""
        self.stop_looking()
        self._release()
        for kind in {torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()} - self._scalers:
            if "scale" in vars(kind):  # FSDP's has its own
                self._scalers.add(kind)
                self._watch.patch(kind, "scale", self._wrap_scale)
        self.recorder = Recorder(self._watch, model, known or [self._latest_loader])
        self._latest_loader = None
        return self.recorder

    def look_for_models(self) -> None:
        """Watch the next model that is called with gradients on, and each new optimiser's."""

        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(original)
            def init(*args: Any, **kwargs: Any) -> None:
                original(*args, **kwargs)
                if not experimenting() and self.recorder and self.recorder.steps:
                    self._look()

            return init

        self._watch.patch(Optimizer, "__init__", wrap)
        self._look()

    def stop_looking(self) -> None:
        torch.nn.Module.__call__ = self._call  # type: ignore[method-assign]

    def _look(self) -> None:
        @shut_out
        def consider(module: torch.nn.Module) -> None:
            # `torch.compile(module)` holds on to `call` after the search is over.
            if torch.nn.Module.__call__ is call and torch.is_grad_enabled():
                with self._watch.shield():
                    self._consider(module)

        @passed_by
        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                consider(module)
            return self._call(module, *args, **kwargs)

        self._passed_over.clear()
        torch.nn.Module.__call__ = call  # type: ignore[method-assign]

    def _consider(self, module: torch.nn.Module) -> None:
        if id(module) in self._passed_over or experimenting():
            return
        if is_foreign(module) or (self.recorder and module is self.recorder.outer()):
            self.stop_looking()
            return
        parts = list(module.modules())
        if any(isinstance(part, torch.nn.Embedding) for part in parts) and len(parts) > 3:
            self.adopt(module)
            if not any(each.requires_grad for each in module.parameters()):
                self._look()  # it may be a teacher, with the student yet to come
                self._passed_over.update(map(id, parts))

    @untraced
    def _tell(self, event: Callable[..., None], *details: Any) -> None:
        if self.recorder and not experimenting():
            with self._watch.shield():
                event(self.recorder, *details)

    def _wrap_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if in_backward():
                return original(tensors, *args, **kwargs)
            self._passes += not experimenting()
            roots = [tensors] if isinstance(tensors, torch.Tensor) else tensors
            self._tell(Recorder.before_backward, roots)
            original(tensors, *args, **kwargs)
            return self._tell(Recorder.after_backward, roots)

        return backward

    def _wrap_clip(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def clip(*args: Any, **kwargs: Any) -> Any:
            norm = original(*args, **kwargs)
            self._tell(
                Recorder.clipped, norm, kwargs.get("max_norm", args[1] if len(args) > 1 else None)
            )
            return norm

        return clip

    def _wrap_clip_by(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
            self._tell(Recorder.clipped, total_norm, max_norm)
            return original(parameters, max_norm, total_norm, *args, **kwargs)

        return clip

    def _wrap_scale(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            if scaler.is_enabled() and isinstance(outputs, torch.Tensor):
                self._tell(Recorder.scaled, original(scaler, torch.ones((), device=outputs.device)))
            return original(scaler, outputs)

        return scale

    def _wrap_scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
            result = original(scaler, optimizer, *args, **kw)
            self._tell(Recorder.scaler_stepped, optimizer)
            return result

        return step

    def _wrap_empty_cache(self, original: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(original)
        def empty_cache() -> None:
            self._tell(Recorder.let_go)
            original()

        return empty_cache

    def _wrap_iter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def iterate(loader: Any) -> Any:
            if not self.recorder:
                self._latest_loader = loader  # a script need not keep it in a variable
            return original(loader)

        return iterate

    @untraced
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if updates_under_way() > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._tell(Recorder.before_update, optimizer)

        def watched() -> Any:
            loss = closure()
            self._tell(Recorder.before_update, optimizer)
            return loss

        return args[:1], kwargs | {"closure": watched}

    @untraced
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if updates_under_way() <= 1:
            self._tell(Recorder.after_update, optimizer)
            if self._passes and not (experimenting() or (self.recorder and self.recorder.began)):
                with self._watch.shield():
                    self._count_empty(optimizer)

    def _count_empty(self, optimizer: Optimizer) -> None:
        """A model that only ever runs under `no_grad` has no steps for a recorder to follow."""
        empty = all(weight.grad is None for weight in tensors_of(optimizer))
        self._empty_steps = self._empty_steps + 1 if empty else 0
        if self._empty_steps == PATIENCE:
            self._watch.found(replace(cut_off("detached"), fix=LOOP["no-gradient"]))

    def _release(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder:
            recorder.release(self._watch.error)

    def _close(self) -> None:
        del self._by_watch[self._watch]
        self.stop_looking()
        self._release()
