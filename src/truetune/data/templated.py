"""Finds the answers in text that already has the model's chat template applied."""

import re

from truetune.data.examples import NoAnswer, Turn
from truetune.data.marks import Marks

_REASONED = re.compile(r"(?<!<think>)(?<![\s])\s*</think>")


def is_templated(text: str, marks: Marks) -> bool:
    header = marks.header.rstrip()
    return bool(header) and header in text


def is_prompt(text: str, marks: Marks) -> bool:
    """Whether it ends as an inference prompt does."""
    return bool(marks.header) and text.endswith((marks.header, marks.header + marks.cue))


def found_turns(text: str, marks: Marks) -> list[Turn]:
    turns, end = [], 0
    openers = "|".join(re.escape(mark) for mark in (marks.header, marks.result_end) if mark)
    while openers and (opener := re.compile(openers).search(text, end)):
        start = opener.end()
        if opener[0] == marks.header and text.startswith(marks.cue, start):
            start += len(marks.cue)
        end, target = _answer(text, start, marks)
        if opener[0] == marks.result_end and (
            marks.result_end in target or marks.header in target or target == marks.call_end
        ):
            end = start  # another result, or another speaker, follows this one
        elif text[start:].strip():
            turns.append(Turn(text[:start], target, bool(_REASONED.search(target))))
    if not turns:
        raise NoAnswer(f"has no answer: nothing follows the template's {marks.header!r}")
    return turns


def _answer(text: str, start: int, marks: Marks) -> tuple[int, str]:
    """Where the answer ends in the text, and the answer with the stop token that it is to learn."""
    stop = marks.stop.search(text, start)
    end = stop.end() if stop else len(text)
    if marks.earlier_end:
        # The same token can also part an answer's reasoning from its text.
        handover = rf"{re.escape(marks.earlier_end)}(?!\s*{re.escape(marks.header)})"
        if earlier := re.compile(handover).search(text, start, end):
            return earlier.end(), text[start : earlier.start()] + marks.answer_end
    return end, text[start:end] + ("" if stop else marks.answer_end)
