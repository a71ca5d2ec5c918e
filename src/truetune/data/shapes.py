"""The example that a record makes, once its columns have their roles."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from truetune.data.examples import (
    BadRow,
    Chat,
    Example,
    Message,
    Misaligned,
    Misshapen,
    Text,
    Tokens,
)
from truetune.data.messages import (
    as_conversation,
    is_conversation,
    is_missing,
    plain,
    read_messages,
    read_tools,
    structure,
    text_in,
    text_of,
)
from truetune.data.names import normal
from truetune.kinds import COLUMN_ROLES

Fields = Mapping[str, Any]
IGNORED = -100
_PLACEHOLDER = re.compile("<(image|audio|video)>")


@dataclass(frozen=True)
class Shape:
    kind: str
    """messages, pairs, labels, text or tokens."""
    roles: dict[str, tuple[str, ...]]
    """The columns of each role. A prompt can have several."""

    @property
    def columns(self) -> dict[str, str]:
        """As --columns takes them."""
        return {role: "+".join(self.roles[role]) for role in COLUMN_ROLES if role in self.roles}

    @property
    def used(self) -> set[str]:
        """The columns that reach the model."""
        read = (names for role, names in self.roles.items() if role not in ("media", "verdict"))
        return set().union(*read)

    def example(self, row: Fields) -> Example:
        if self.kind == "tokens":
            return _tokens({role: row[column] for role, (column,) in self.roles.items()})
        if self.kind == "text":
            return Text(self._joined(row, "text"))
        label = None
        if self.kind == "messages":
            messages = read_messages(self._cell(row, "messages"))
        elif self.kind == "labels":
            if not (label := text_of(self._cell(row, "label")).strip()):
                raise BadRow(f"has no label in {self.roles['label'][0]!r}")
            messages = [Message("user", self._joined(row, "text")), Message("assistant", label)]
        else:
            messages = self._history(row) + self._prompt(row)
        if self.kind != "labels":
            self._refuse_untrainable(row, messages)
        unanswered = "reply" in self.roles and (
            all(m.role != "assistant" for m in messages)
            or (messages[-1].role == "user" and not is_missing(self._cell(row, "reply")))
        )
        if "answer" in self.roles or unanswered:
            messages = self._answered(row, messages, "reply" if unanswered else "answer")
        if "system" in self.roles and (system := text_in(self._cell(row, "system"))).strip():
            if messages[0].role != "system":
                messages.insert(0, Message("system", system))
            elif messages[0].content != system:
                raise BadRow("has two system prompts: one in its messages and one beside them")
        tools = read_tools(self._cell(row, "tools")) if "tools" in self.roles else None
        return Chat(messages, tools, label)

    def _refuse_untrainable(self, row: Fields, messages: list[Message]) -> None:
        if "verdict" in self.roles and str(self._cell(row, "verdict")).lower() == "false":
            raise BadRow(
                f"has an answer to avoid, since its {self.roles['verdict'][0]!r} is false (if that "
                "means something else, rename the column)"
            )
        if "media" in self.roles and any(_PLACEHOLDER.search(m.content) for m in messages):
            raise BadRow(f"asks about its {self.roles['media'][0]!r}, and only text can be trained")

    def _cell(self, row: Fields, role: str) -> Any:
        return row[self.roles[role][0]]

    def _joined(self, row: Fields, role: str) -> str:
        texts = [text for column in self.roles[role] if (text := text_of(row[column])).strip()]
        if not texts:
            raise BadRow(f"has nothing in {self.roles[role][0]!r}")
        return "\n\n".join(texts)

    def _history(self, row: Fields) -> list[Message]:
        past = structure(self._cell(row, "history"), "a history") if "history" in self.roles else []
        if is_missing(past) or is_conversation(past):
            return read_messages(past) if is_conversation(past) else []
        if not isinstance(past := plain(past), list) or not all(map(_is_pair, past)):
            raise BadRow("has a history that is not a list of [prompt, answer] pairs")
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in past)
        return [Message(role, text_of(text)) for turn in turns for role, text in turn]

    def _prompt(self, row: Fields) -> list[Message]:
        prompt = self._cell(row, "prompt")
        if isinstance(prompt, Mapping) and is_conversation(prompt.get("messages")):
            prompt = prompt["messages"]
        if is_conversation(prompt):
            return read_messages(prompt)
        if (written := as_conversation(prompt)) is not prompt and len(self.roles["prompt"]) == 1:
            with suppress(BadRow):
                # A chat that has its answer already is what the row asks about.
                if (messages := read_messages(written))[-1].role != "assistant":
                    return messages
        return [Message("user", self._joined(row, "prompt"))]

    def _answered(self, row: Fields, prompt: list[Message], role: str) -> list[Message]:
        column = self.roles[role][0]
        answer = row[column]
        if is_missing(answer):
            raise BadRow(f"has no answer in {column!r}")
        if "prompt" in self.roles and is_conversation(as_conversation(self._cell(row, "prompt"))):
            answer = as_conversation(answer)
        if is_conversation([answer]):
            answer = [answer]
        if is_conversation(answer):
            answers = read_messages(answer)
            if answers[0].role in ("system", "user"):  # the whole chat, prompt and all
                return answers
        else:
            if normal(column) == "answers":
                answer = _first_reference(answer)
            reasoning = text_of(self._cell(row, "reasoning")) if "reasoning" in self.roles else ""
            answers = [Message("assistant", text_of(answer), reasoning)]
        if "history" not in self.roles:
            for message in prompt:
                message.trained = False
        return prompt + answers


def _is_pair(turn: Any) -> bool:
    flat = isinstance(turn, list) and not any(isinstance(said, list | dict) for said in turn)
    return flat and len(turn) == 2


def _first_reference(answers: Any) -> Any:
    """Question-answering sets list the accepted answers, as SQuAD's {"text": [...]} does."""
    while not isinstance(answers, str) and hasattr(answers, "__len__"):
        if isinstance(answers, Mapping) and "text" not in answers:
            break
        answers = answers["text"] if isinstance(answers, Mapping) else next(iter(answers), "")
    return answers


def _tokens(cells: dict[str, Any]) -> Tokens:
    arrays = {}
    for role, cell in cells.items():
        if role != "ids" and is_missing(cell):
            continue
        try:
            array = np.asarray(structure(cell, f"a list of {role}"))
        except ValueError:
            array = np.empty(0)
        if array.ndim != 1 or array.dtype.kind not in "iub" or not len(array):
            problem = Misshapen if role == "labels" else BadRow
            raise problem(f"has {role} that are not a list of whole numbers, one for each token")
        arrays[role] = array
    ids = arrays["ids"]
    for role, array in arrays.items():
        if len(array) != len(ids):
            raise Misshapen(f"has {len(ids)} input_ids and {len(array)} {role}")
    if ids.min() < 0 or ids.max() >= 2**31:
        raise BadRow("has input_ids that no tokenizer gives: below 0, or in the billions")
    labels = arrays.get("labels", ids)
    is_target = (labels != IGNORED) & (arrays.get("target flags", 1) != 0)
    kept = arrays["attention flags"] != 0 if "attention flags" in arrays else slice(None)
    ids, labels, is_target = ids[kept], labels[kept], is_target[kept]
    if len(wrong := np.flatnonzero((labels != ids) & is_target)):
        at = wrong[0]
        raise Misaligned(f"has the id {ids[at]} and the label {labels[at]} at position {at}")
    return Tokens(ids.astype(np.int32), is_target)
