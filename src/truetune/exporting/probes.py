"""The rows on which an export is compared with the trained model."""

from dataclasses import dataclass

import numpy as np

from truetune.data.rows import Row
from truetune.exporting.trained import Trained
from truetune.training.using.keepsakes import held_out

ROWS, LENGTH = 8, 128
SAMPLES = (
    ("What should I do first?", "Read the whole task, then begin with the part that you know."),
    ("Add 1250 and 37.5, please.", "1250 + 37.5 = 1287.5, so it's a little under 1,300."),
    ("Résume la leçon en une phrase.", "L'élève a bien compris : l'eau gèle à 0 °C. 你好!"),
    ("Write a function that doubles x.", "def double(x):\n    return 2 * x  # that's all\n"),
)


@dataclass(frozen=True)
class Probes:
    rows: list[Row]
    origin: str


def choose_probes(trained: Trained) -> Probes:
    """The run's own rows show best what it learned."""
    rows, origin = held_out(trained.run.folder).rows, "the run's evaluation rows"
    if not rows:
        rows, origin = [_sample(trained, *sample) for sample in SAMPLES], "sample text"
    length = min(LENGTH, trained.run.options.max_length or LENGTH)
    spread = rows[:: max(1, len(rows) // ROWS)][:ROWS]
    return Probes([_shortened(row, length) for row in spread], origin)


def _sample(trained: Trained, question: str, answer: str) -> Row:
    tokenizer = trained.tokenizer
    if trained.chats:
        prompt = trained.render(trained.system, question)
        context = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    else:
        context = tokenizer(question)["input_ids"]
    label_or_answer = (
        [0] if trained.classifies else tokenizer.encode(answer, add_special_tokens=False)
    )
    ids = np.array(context + label_or_answer, np.int32)
    return Row(ids, np.arange(len(ids)) >= len(context))


def _shortened(row: Row, length: int) -> Row:
    """The first token, on which attention rests, and those that lead up to the last target."""
    end = int(row.target_positions[-1]) + 1
    kept = [0, *range(max(1, end - length + 1), end)]
    return Row(row.ids[kept], row.is_target[kept])
