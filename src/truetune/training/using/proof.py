"""A quicker way to losses or answers is taken only if it gives the unmodified model's numbers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from truetune.data.rows import Row
from truetune.doctor.agreement import FLOORS, Gap, loss_gap, tolerance
from truetune.engine.generation import Answer
from truetune.engine.paths import Path
from truetune.engine.predictor import Predictor, Way
from truetune.training.path_proof import proof_rows

ROW_LENGTHS, ANSWER_LENGTH = (16, 14, 12), 3
Trial = tuple[np.ndarray, Callable[[], np.ndarray]]
"""What a quicker way claims, and how to get the unmodified model's numbers for the same."""


def speed_up_losses(predictor: Predictor, rows: Sequence[Row]) -> None:
    def trial(path: Path, length: int) -> Trial:
        short = proof_rows(rows, length, [], pools=False)
        return predictor.losses(short, path), partial(_true_losses, predictor, short)

    sound = (path for path in predictor.fast_paths() if _agrees(predictor, partial(trial, path)))
    predictor.path = next(sound, predictor.plain_path())


def speed_up_layers(predictor: Predictor, answers: Sequence[Answer]) -> None:
    def trial(length: int) -> Trial:
        short = proof_rows(
            [each.as_row([0]) for each in (answers[0], answers[-1])], length, [], False
        )
        return predictor.losses_as_answering(short), partial(_true_losses, predictor, short)

    predictor.folds = predictor.may_fold
    predictor.folds = predictor.folds and _agrees(predictor, trial)


def speed_up_answers(predictor: Predictor, answers: Sequence[Answer]) -> None:
    predictor.way = _first_sound(predictor, predictor.quicker_ways(), answers)


def speed_up_turns(predictor: Predictor, answer: Answer) -> None:
    ways: list[Way] = ["continued"] if predictor.attends_only else []
    predictor.turn_way = _first_sound(predictor, ways, [answer])


def speed_up_classes(predictor: Predictor, texts: Sequence[np.ndarray]) -> None:
    def trial(length: int) -> Trial:
        short = _shortened([Answer(text, 1) for text in (texts[0], texts[-1])], length)
        return predictor.classify(short, "shared"), partial(predictor.classify, short, "padded")

    predictor.way = "shared" if predictor.attends_only and _agrees(predictor, trial) else "padded"


def _first_sound(predictor: Predictor, ways: list[Way], answers: Sequence[Answer]) -> Way:
    def trial(way: Way, length: int) -> Trial:
        tried = [Answer(prompt, ANSWER_LENGTH) for prompt in _shortened(answers, length)]
        predictor.generate(tried, way)
        rows = [answer.as_row(answer.tokens) for answer in tried]
        claimed = np.concatenate([answer.losses for answer in tried])
        return claimed, partial(_true_losses, predictor, rows)

    return next((way for way in ways if _agrees(predictor, partial(trial, way))), "alone")


def _shortened(answers: Sequence[Answer], length: int) -> list[np.ndarray]:
    """Three short prompts, all of which share a prefix."""
    rows = [answer.as_row([0]) for answer in (answers[0], answers[-1])]
    prompts = [row.ids[:-1] for row in proof_rows(rows, length, [], pools=False)]
    prompts[1] = np.concatenate([prompts[0][:2], prompts[1]])
    return prompts


def _true_losses(predictor: Predictor, rows: Sequence[Row]) -> np.ndarray:
    return predictor.losses(rows, predictor.plain_path())


def _agrees(predictor: Predictor, trial: Callable[[int], Trial]) -> bool:
    """As in training, 16 bits are allowed what the unmodified model's own noise calls for.

    A few tokens can understate that noise, so a trial that fails is pooled with shorter ones.
    """
    rounding, gap, noise = predictor.rounding, 0.0, 0.0
    try:
        for length in ROW_LENGTHS:
            claimed, reference = trial(length)
            gap = max(gap, loss_gap(claimed, true := reference()))
            if gap <= FLOORS[rounding].loss or rounding == "fp32":
                return gap <= FLOORS[rounding].loss
            with predictor.rounding_otherwise():
                noise = max(noise, loss_gap(reference(), true))
            if gap <= tolerance(rounding, Gap(noise)).loss:
                return True
    except Exception:  # an unforeseen model or card can fail in any way
        return False
    return False
