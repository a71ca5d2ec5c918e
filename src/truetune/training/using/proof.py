"""A quicker way to losses or answers is taken only if it gives the unmodified model's numbers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from truetune.data.rows import Row
from truetune.doctor.agreement import FLOORS, loss_gap
from truetune.engine.generation import Answer
from truetune.engine.paths import Path
from truetune.engine.predictor import Predictor, Way
from truetune.training.path_proof import proof_rows

ROW_LENGTH, ANSWER_LENGTH = 16, 3


def speed_up_losses(predictor: Predictor, rows: Sequence[Row]) -> None:
    rows = proof_rows(rows, ROW_LENGTH, [], pools=False)
    true = predictor.losses(rows, predictor.plain_path())

    def compare(path: Path) -> tuple[np.ndarray, np.ndarray]:
        return predictor.losses(rows, path), true

    sound = (path for path in predictor.fast_paths() if _agrees(predictor, partial(compare, path)))
    predictor.path = next(sound, predictor.plain_path())


def speed_up_answers(predictor: Predictor, answers: Sequence[Answer]) -> None:
    rows = [answer.as_row([0]) for answer in (answers[0], answers[-1])]
    prompts = [row.ids[:-1] for row in proof_rows(rows, ROW_LENGTH, [], pools=False)]
    prompts[1] = np.concatenate([prompts[0][:2], prompts[1]])  # so that all share a prefix

    def compare(way: Way) -> tuple[np.ndarray, np.ndarray]:
        tried = [Answer(prompt, ANSWER_LENGTH) for prompt in prompts]
        predictor.generate(tried, way)
        rows = [answer.as_row(answer.tokens) for answer in tried]
        claimed = np.concatenate([answer.losses for answer in tried])
        return claimed, predictor.losses(rows, predictor.plain_path())

    sound = (way for way in predictor.quicker_ways() if _agrees(predictor, partial(compare, way)))
    predictor.way = next(sound, "alone")


def _agrees(predictor: Predictor, compare: Callable[[], tuple[np.ndarray, np.ndarray]]) -> bool:
    try:
        return loss_gap(*compare()) <= FLOORS[predictor.rounding].loss
    except Exception:  # an unforeseen model or card can fail in any way
        return False
