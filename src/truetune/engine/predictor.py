"""A model in use: the losses of rows, and greedy answers. Nothing that it gives is a tensor."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path as Folder
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from truetune.data.rows import Row
from truetune.data.sharing import walk
from truetune.engine import loading, memory, routes
from truetune.engine.classification import Classifier
from truetune.engine.fast import FastPath
from truetune.engine.folding import Folding
from truetune.engine.generation import Answer, Continuing, generate_padded
from truetune.engine.machine import Machine
from truetune.engine.objectives import NextToken, Objective
from truetune.engine.overrides import attention_named
from truetune.engine.paths import Losses, Path
from truetune.engine.plain import PlainPath
from truetune.engine.products import lone_tokens_without_onednn
from truetune.engine.shared_generation import generate_shared
from truetune.engine.stand_ins import StandIns
from truetune.engine.survey import Survey, survey
from truetune.engine.widening import widened
from truetune.findings import UsageError
from truetune.options import Options, Precision

Way = Literal["shared", "padded", "alone", "continued"]
"""Of generating: from one cache of the shared prefix; by stock batches; by stock single rows; or
by those, from the cache that the row before left."""
Generate = Callable[[Any, Sequence[Answer], Sequence[int]], None]
Progress = Callable[[int], None]
"""Hears how many more answers are done."""
MOST_ROWS = {"cpu": 128, "mps": 128, "cuda": 512}
MOST_PROMPT_TOKENS = {"cpu": 8192, "mps": 8192, "cuda": 32768}
"""That a batch computes beyond its first prompt."""
CACHE_SHARE, FOLDING_SHARE = 0.4, 0.5
"""Of the free memory."""


class _Guessing(FastPath):
    """Also notes the likeliest token at each target."""

    guesses: list[Tensor]

    def losses(self, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        self.guesses = []
        return super().losses(rows, weight)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = super()._logits(hidden)
        self.guesses.append(logits.max(-1).indices)
        return logits


class Predictor:
    """It takes the reference's ways until the caller, having proved quicker ones, sets those."""

    def __init__(
        self,
        model: Any,
        machine: Machine,
        stops: Sequence[int],
        objective: Objective | None = None,
        fp32_modules: Sequence[str] = (),
    ) -> None:
        self.model, self.machine, self.stops = model.eval(), machine, list(stops)
        self.way: Way | None = None
        self.turn_way: Way | None = None
        """For one answer after another, as in a chat."""
        self.folds: bool | None = None
        """Whether answers are computed with the adapter folded into the base."""
        self._folding: Folding | None = None
        self._continuing = Continuing()
        self._found, self._longest = Survey(objective or NextToken()), 0
        self.path = self.plain_path()
        self._cleanup = ExitStack()
        self._to_widen = list(fp32_modules) if machine.precision == "fp16" else []

    @property
    def _stock(self) -> Any:
        return loading.unwrapped(self.model)

    @property
    def vocab_size(self) -> int:
        return len(self._stock.get_input_embeddings().weight)

    @property
    def rounding(self) -> Precision:
        """8-bit layers also round their inputs, by the outliers of the whole batch."""
        return (
            "bf16" if getattr(self._stock, "is_loaded_in_8bit", False) else self.machine.precision
        )

    @property
    def attends_only(self) -> bool:
        """A token depends on those before it through their keys and values, and in no other way."""
        return not self._found.obstacle

    def make_ready(self, longest: int) -> None:
        """For rows of up to this many tokens."""
        if longest <= self._longest:
            return
        before, self._longest = self._found, longest
        with self.machine.autocast():  # parts of the model may be wider than the rest
            self._found = survey(self._stock, longest, before.objective)
        self.model.eval()
        self.path = self.plain_path()
        if self._found.obstacle != before.obstacle:
            self.way = self.turn_way = None
        if self._found.attention_capped:  # transformers' default attention leaves the cap out
            self._stock.set_attn_implementation("eager")
        names, self._to_widen = self._to_widen, []
        self._cleanup.enter_context(widened(self._stock, self._found.layers, names))

    @contextmanager
    def as_base(self) -> Iterator[None]:
        """With the adapter switched off."""
        trained = {parameter: parameter.requires_grad for parameter in self.model.parameters()}
        try:
            with self.model.disable_adapter():
                yield
        finally:
            for parameter, flag in trained.items():
                parameter.requires_grad_(flag)

    @contextmanager
    def rounding_otherwise(self) -> Iterator[None]:
        """The reference's ways take a row at a time within this, with another attention routine."""
        usual, self._found = self._found, replace(self._found, row_by_row=True)
        try:
            with attention_named(self._stock, "eager"):
                yield
        finally:
            self._found = usual

    @property
    def folding(self) -> Folding:
        if self._folding is None:
            # A CPU's weights are mapped from their file, and folding copies them.
            needed = memory.bytes_of(p for p in self._stock.parameters() if p.is_cpu)
            fits = needed < FOLDING_SHARE * self.machine.free_memory()
            self._folding = Folding(self._stock, self._found.groups if fits else [])
        return self._folding

    @property
    def may_fold(self) -> bool:
        """bitsandbytes reads a packed weight for one token without unpacking it."""
        return not getattr(self._stock, "is_quantized", False) and bool(self.folding.stand_ins)

    def keep_stock(self) -> None:
        """For a model that others also use, and may change or save."""
        if self._folding:
            self._folding.undo()
        self.folds, self._folding, self.path = False, Folding(self._stock, []), self.plain_path()

    def plain_path(self) -> Path:
        return PlainPath(self._stock, self._found, self.machine)

    def fast_paths(self) -> Iterator[Path]:
        if not self.attends_only:
            return
        for using in routes.quick_to_start(self.folding, self._found, self.machine):
            path = _Guessing(self._stock, self._found, self.machine, using)
            path.plan = memory.Plan(self._most_nodes)
            yield path

    def quicker_ways(self) -> list[Way]:
        if self._found.row_by_row:
            return []
        return ["shared", "padded"] if self.attends_only else ["padded"]

    def losses(self, rows: Sequence[Row], path: Path | None = None) -> np.ndarray:
        """Of each target, in the rows' order."""
        with loading.quiet():
            return (path or self.path).losses(rows, None).in_row_order()

    def losses_and_guesses(self, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray | None]:
        """The fast path also gives the likeliest token at each target."""
        with loading.quiet():
            losses = self.path.losses(rows, None)
        if not isinstance(self.path, _Guessing):
            return losses.in_row_order(), None
        guesses = replace(losses, values=torch.cat(self.path.guesses))
        return losses.in_row_order(), guesses.in_row_order().astype(int)

    def losses_as_answering(self, rows: Sequence[Row]) -> np.ndarray:
        """The plain path's, through the layers that answers take."""
        with self._inferring():
            return self.losses(rows, self.plain_path())

    def generate(
        self, answers: Sequence[Answer], way: Way | None = None, heard: Progress | None = None
    ) -> None:
        """Fills the answers in."""
        way = way or self.way or "alone"
        special: dict[Way, Generate] = {"shared": generate_shared, "continued": self._continuing}
        with self._inferring(), lone_tokens_without_onednn(self._stock, self.machine):
            for batch in self._batches(answers, way):
                self._fitted(special.get(way, generate_padded), batch)
                if heard:
                    heard(len(batch))

    def _fitted(self, generate: Generate, batch: list[Answer]) -> None:
        """A batch's size is an estimate. One that does not fit is begun again in halves."""
        try:
            generate(self._stock, batch, self.stops)
            return
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise UsageError(
                    f"A prompt of {len(batch[0].prompt):,} tokens and its answer do not fit on the "
                    "device. Lower --max-new-tokens, free the device, or pass --device cpu."
                ) from None
        for answer in batch:
            answer.tokens, answer.losses, answer.stopped = [], [], False
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            self._fitted(generate, half)

    def classify(self, texts: Sequence[np.ndarray], way: Way | None = None) -> np.ndarray:
        """For each text, the logarithm of each class's probability."""
        rows = [Answer(text, 1).as_row([0]) for text in texts]
        classifier = Classifier(self._stock, self._found, self.machine)
        with self._inferring():
            if (way or self.way) == "shared":
                return classifier.shared(rows, self._most_nodes)
            return classifier.padded(rows)

    @property
    def _most_nodes(self) -> int:
        return self._longest + MOST_PROMPT_TOKENS[self.machine.device.type]

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        stand_ins = StandIns(self._stock, self.machine, self.folding if self.folds else None)
        with torch.no_grad(), loading.quiet(), self.machine.autocast(), stand_ins.installed():
            yield

    def _batches(self, answers: Sequence[Answer], way: Way) -> Iterator[list[Answer]]:
        """Prompts that share the most go together or, where nothing is shared, like lengths."""
        if way == "shared":
            branches = walk([answer.as_row([0]) for answer in answers])
            order = [(answers[branch.index], branch.shared) for branch in branches]
        else:
            order = [(answer, 0) for answer in sorted(answers, key=lambda a: -len(a.prompt))]
        kind, room = self.machine.device.type, self._cache_room()
        most_rows = MOST_ROWS[kind] if way in ("shared", "padded") else 1
        batch: list[Answer] = []
        shared = widest = computed = 0
        for answer, as_before in order:
            length = len(answer.prompt)
            shared, widest = min(shared, as_before), max(widest, length + answer.cap)
            computed += length - as_before
            cached = shared + (len(batch) + 1) * (widest - shared)
            if len(batch) in (0, most_rows) or cached > room or computed > MOST_PROMPT_TOKENS[kind]:
                if batch:
                    yield batch
                batch, shared, widest, computed = [], length, length + answer.cap, 0
            batch.append(answer)
        if batch:
            yield batch

    def _cache_room(self) -> float:
        """In tokens."""
        width = self._stock.get_input_embeddings().weight.shape[1]
        token = self._found.cached or 2 * width * max(1, len(self._found.layers))
        return CACHE_SHARE * self.machine.free_memory() / (token * self.machine.dtype.itemsize)

    def let_go(self) -> None:
        self._cleanup.close()
        del self.model, self.path, self._continuing, self._folding

    def close(self) -> None:
        """Makes room for another model."""
        self.let_go()
        gc.collect()
        if self.machine.device.type == "cuda":
            torch.cuda.empty_cache()


def load_tuned(folder: Folder, options: Options, machine: Machine, stops: list[int]) -> Predictor:
    how = options.quantize, options.trust_remote_code
    try:
        model = loading.load_saved(folder, machine.device, machine.dtype, None, *how)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"Cannot load {folder}: {' '.join(str(error).split())[:400]}") from None
    if stops:  # peft leaves an adapter with its base model's
        loading.unwrapped(model).generation_config.eos_token_id = stops
    objective = loading.saved_objective(folder)
    return Predictor(model, machine, stops, objective, options.fp32_modules or ())


def load_base(
    base: loading.Checkpoint, vocab_size: int, options: Options, machine: Machine, stops: list[int]
) -> Predictor:
    """As training began: a new head or new tokens have the random weights that they had then."""
    torch.manual_seed(options.seed)
    model = base.load(machine.device, machine.dtype, options.quantize)[0]
    loading.grow_embeddings(model, vocab_size)
    return Predictor(model, machine, stops, base.objective, options.fp32_modules or ())
