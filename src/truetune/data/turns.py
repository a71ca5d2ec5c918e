"""A chat as turns: for each answer, the prompt that inference gives and the text to train."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from truetune.data import fidelity
from truetune.data.dialect import END_THINK, INLINE, THINK, learn_dialect, with_system
from truetune.data.examples import BadRow, Chat, Dropped, Message, NoAnswer, Turn
from truetune.data.marks import learn_marks
from truetune.data.template import Template
from truetune.data.vocabulary import Vocabulary

_HERE = "Zqhx"
"""Marks a place in a message, to find that place in a rendering."""
_OPEN_BLOCK = re.compile(r"(?:<([\w:]*think\w*)>|\[(THINK)\])\s*$")


class ChatFormat:
    """A chat template, and all that was learned about it."""

    def __init__(
        self,
        template: Template,
        vocabulary: Vocabulary,
        system: str | None = None,
        *,
        force_reasoning: bool = False,
    ) -> None:
        """With `force_reasoning`, a template that has no notion of it gets it as <think> text."""
        self.vocabulary = vocabulary
        self.dialect = learn_dialect(template)
        self.can_force = not self.dialect.reasoning and "enable_thinking" not in template.variables
        self._forced = force_reasoning and self.can_force
        self.knows_reasoning = bool(self.dialect.reasoning) or END_THINK in template.source
        if self._forced and not self.knows_reasoning:
            self.dialect = replace(self.dialect, reasoning=INLINE)
        self.template, self.folds_system = with_system(template, self.dialect, system)
        self.marks = learn_marks(self.template, self.dialect, vocabulary)
        self._opens_reasoning = bool(_OPEN_BLOCK.search(self.marks.header + self.marks.cue))

    def turns(self, chat: Chat, *, only_last: bool = False) -> Iterator[Turn]:
        messages = chat.messages
        answers = [
            at for at, m in enumerate(messages) if m.role == "assistant" and m.trained and at > 0
        ]
        if not answers:
            raise NoAnswer("has no answer to train on: no assistant's message follows a prompt")
        spelled = self.dialect.spell(chat)
        checked = 0
        for at in answers[-1:] if only_last else answers:
            answer = messages[at]
            prompt = self.template.render(spelled[:at], chat.tools, prompt=True)
            fidelity.check_prompt(messages[checked:at], None if checked else chat.tools, prompt)
            checked = at + 1
            target = self._continuation(chat, spelled[: at + 1], prompt)
            if self._opens_reasoning or self._forced:
                target = self._with_reasoning(answer.reasoning, prompt, target)
            yield Turn(prompt, self._ended(answer, target), bool(answer.reasoning))

    def _continuation(self, chat: Chat, spelled: list[dict[str, Any]], prompt: str) -> str:
        """What follows the prompt when the last message is rendered as the chat's last."""
        whole = self.template.render(spelled, chat.tools, prompt=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        *history, before, answer = chat.messages[: len(spelled)]
        history.append(replace(before, content=before.content + _HERE))

        def tail(*last: Message) -> str:
            """The rendering from the end of the message before the answer."""
            marked = self.dialect.spell(Chat([*history, *last]))
            text = self.template.render(marked, chat.tools, prompt=not last)
            if _HERE not in text:
                raise Dropped("a message")
            return text.partition(_HERE)[2].replace(_HERE, "")

        invitation, rest = tail(), tail(answer)
        if not rest.startswith(invitation) and self.dialect.reasoning and not answer.reasoning:
            try:
                thoughtless = tail(replace(answer, reasoning=_HERE))
            except BadRow:
                thoughtless = ""
            if thoughtless.startswith(invitation):
                rest = thoughtless
        if rest.startswith(invitation):
            return rest[len(invitation) :]
        # The answer's own first characters may happen to match the prompt's last.
        words = (answer.reasoning or answer.content).strip()
        cut = self.vocabulary.shared_start(invitation, rest)
        whole_at = (at for at in range(cut, -1, -1) if rest.startswith(words, at))
        return rest[cut if words in rest[cut:] else next(whole_at, cut) :]

    def _with_reasoning(self, reasoning: str, prompt: str, target: str) -> str:
        """If the prompt opens a reasoning block, the target fills and closes it."""
        opened = _OPEN_BLOCK.search(prompt[-40:])
        if not opened:
            lost = self._forced and reasoning and END_THINK not in target
            return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{target}" if lost else target
        closer = f"</{opened[1]}>" if opened[1] else f"[/{opened[2]}]"
        inside, closed, after = target.removeprefix(opened[0].rstrip()).partition(closer)
        if not closed:
            return f"{reasoning}\n{closer}\n\n{inside}"
        return (inside if inside.strip() else reasoning + inside) + closer + after

    def _ended(self, answer: Message, target: str) -> str:
        stop = self.marks.stop.search(target, fidelity.end_of_answer(answer, target))
        if stop:
            return target[: stop.end()]
        return target + (self.marks.call_end if answer.calls else self.marks.answer_end)
