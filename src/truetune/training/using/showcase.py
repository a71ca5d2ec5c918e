"""A few answers before and after training, for the report."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from truetune.engine import loading
from truetune.engine.generation import Answer
from truetune.engine.layout import Layout
from truetune.engine.one_device import OneDevice
from truetune.engine.predictor import Predictor, load_base
from truetune.progress import Observer, Run, SampleAnswer
from truetune.training.readiness import Job
from truetune.training.using import answering

COUNT, MOST_TOKENS, PROMPT_TOKENS_SHOWN = 3, 64, 120
SHARE, LEAST_SECONDS, MOST_SECONDS = 0.025, 0.1, 2.0
"""For each of the two models: a share of the training's time, within these bounds."""
LEAST_SECONDS_TO_LOAD = 1.0


@contextmanager
def answers_noted(job: Job, layout: Layout, run: Run, observer: Observer) -> Iterator[None]:
    """Around the saving, which closes the layout and so makes room for a full run's base."""
    trained_for = sum(step.seconds for step in run.metrics)
    seconds = min(max(SHARE * trained_for, LEAST_SECONDS), MOST_SECONDS)
    # Reading the prompts takes up to a third of a step, and cannot be cut short.
    affordable = trained_for / 3 <= seconds * len(run.metrics)
    if not (job.prepared.form and affordable and type(layout) is OneDevice):
        yield
        return
    stops, before, after = job.prepared.stop_token_ids, [], []
    with _optional(observer), layout.lent(stops) as tuned:
        showcase = _Showcase(job, seconds)
        after = showcase.answers(tuned)
        if job.options.method == "lora":
            with tuned.as_base():
                before = showcase.answers(tuned)
    start = time.perf_counter()
    yield
    loads_soon = time.perf_counter() - start <= max(SHARE * trained_for, LEAST_SECONDS_TO_LOAD)
    if after and not before and loads_soon:
        base = loading.Checkpoint(job.model, job.objective, job.options.trust_remote_code)
        load = partial(load_base, base, job.prepared.vocab_size, job.options, layout.machine, stops)
        with _optional(observer), closing(load()) as predictor:
            before = showcase.answers(predictor)
    if after:
        run.answers = showcase.samples(before, after)


@contextmanager
def _optional(observer: Observer) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, it must not cost the run its model
        observer.stage(f"Leaving answers out of the report: {str(error)[:200]}")


class _Showcase:
    def __init__(self, job: Job, seconds: float) -> None:
        data = job.prepared
        assert data.form is not None
        self._text = partial(answering.decoded, data.form.vocabulary)
        self._context, self._seconds = data.form.vocabulary.context, seconds
        self._deadline: float | None = None
        self._held_out = len(data.eval) > 0
        rows = data.eval if self._held_out else data.train
        spread = rows.take(range(0, len(rows), -(-len(rows) // COUNT)))
        whole = data.form if job.options.train_on == "all" else None
        found = answering.questions(spread, data.stop_token_ids, whole)
        # Each chat's first answer, whose prompt is the shortest.
        self._questions = list({each.number: each for each in reversed(found)}.values())[::-1]

    def answers(self, predictor: Predictor) -> list[str]:
        self._deadline = None
        answers = [
            Answer(each.prompt, min(2 * len(each.reference) + 2, MOST_TOKENS), self._is_late)
            for each in self._questions
        ]
        if answers:
            answering.answer(predictor, answers, self._context)
        return [self._text(each.prompt, each.said) + "…" * (not each.stopped) for each in answers]

    def _is_late(self, _: list[int]) -> bool:
        self._deadline = self._deadline or time.perf_counter() + self._seconds
        return time.perf_counter() > self._deadline

    def samples(self, before: list[str], after: list[str]) -> list[SampleAnswer]:
        samples = []
        for at, each in enumerate(self._questions):
            end = each.prompt[-PROMPT_TOKENS_SHOWN:].tolist()
            sample = SampleAnswer(
                row=each.number,
                held_out=self._held_out,
                prompt="…" * (len(end) < len(each.prompt)) + self._text([], end),
                reference=self._text(each.prompt, each.reference),
                before=before[at] if before else None,
                after=after[at],
            )
            samples.append(sample)
        return samples
