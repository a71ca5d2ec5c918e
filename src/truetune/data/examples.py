"""Examples: what a row of data means, whatever its file, its shape or the model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class BadRow(Exception):
    """A row that cannot be used. The message completes "train.jsonl line 17 ..."."""

    kind = "unreadable"


class NoAnswer(BadRow):
    kind = "no-targets"


class Misaligned(BadRow):
    kind = "labels-misaligned"


class Misshapen(BadRow):
    kind = "labels-shape"


class Refused(BadRow):
    """The chat template raised an error."""

    kind = "template-refused"


class Dropped(BadRow):
    kind = "content-dropped"

    def __init__(self, what: str) -> None:
        super().__init__(f"has {what} that the chat template drops or garbles")
        self.what = what


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(slots=True)
class Message:
    role: str
    """system, user, assistant or tool."""
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """Of the call that a tool's message answers."""
    name: str = ""
    trained: bool = True
    """False for an answer that is only context."""


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    label: str | None = None
    """The class, in text + label data. It is the last message's content too."""


@dataclass(slots=True)
class Text:
    """A document, or a chat that already has its template applied."""

    text: str
    continues: bool = False
    """The next example holds more of the same document."""
    resumes: bool = False
    """So does the example before."""


@dataclass(slots=True)
class Tokens:
    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]


class Labelled(NamedTuple):
    """A chat of one question, as a classifier takes it."""

    system: str
    text: str
    label: str = ""


Example = Chat | Text | Tokens


class Turn(NamedTuple):
    """One answer of a chat, as text."""

    prompt: str
    """All that the model is given at inference."""
    target: str
    reasoned: bool = False
