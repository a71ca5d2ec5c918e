"""An Ollama Modelfile. Ollama reads no Jinja, so the prompt format is learned from small chats."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError

from truetune.findings import Finding

SYSTEM, FIRST, ANSWER, LAST = "Systemword", "Firstword", "Answerword", "Lastword"
SAMPLING = ("temperature", "top_p", "top_k", "min_p")
NO_FORMAT = Finding(
    code="modelfile-left-out",
    severity="warning",
    message="The chat template is more than fixed text around the messages, so Ollama would "
    "prompt the model wrongly. No Modelfile was written.",
    fix="Serve the file with llama-server, which runs the template itself.",
)


@dataclass(frozen=True)
class PromptFormat:
    """The fixed text around the messages of a chat."""

    opening: str
    """In front of the first question, in a chat with no system prompt."""
    around_system: tuple[str, str] | None
    system_goes_last: bool
    """The system prompt stands in front of the last question, as in Mistral's format."""
    before_answer: str
    after_answer: str
    invitation: str

    @classmethod
    def learn(cls, render: Callable[..., str]) -> Self | None:
        """None for a template that is more than fixed text around the messages."""
        parts = re.split(f"{FIRST}|{ANSWER}|{LAST}", render(None, FIRST, ANSWER, LAST))
        if len(parts) != 4:
            return None
        opening, before_answer, after_answer, invitation = parts
        around, last = None, False
        try:
            head, _, rest = render(SYSTEM, FIRST, ANSWER, LAST).partition(SYSTEM)
        except TemplateError:  # it takes no system prompt
            rest = ""
        if rest:
            last = ANSWER in head
            head = head.partition(ANSWER + after_answer)[2] if last else head
            around = head, re.split(f"{FIRST}|{LAST}", rest)[0]
        form = cls(opening, around, last, before_answer, after_answer, invitation)
        agrees = (
            form._render(system, *turns) == render(system, *turns)
            for system in (None, SYSTEM if around else None)
            for turns in ("a", "abcde")
        )
        return form if all(agrees) else None

    def _render(self, system: str | None, *turns: str) -> str:
        said = system.join(self.around_system) if system and self.around_system else None
        text = said if said and not self.system_goes_last else self.opening
        for at, turn in enumerate(turns):
            if said and self.system_goes_last and at == len(turns) - 1:
                text += said
            text += f"{self.before_answer}{turn}{self.after_answer}" if at % 2 else turn
        return text + self.invitation

    def go_template(self, start: str, system: str) -> str:
        """`start` is the token that Ollama adds by itself; `system` an expression."""
        opening, inserted = _literal(self.opening.removeprefix(start)), ""
        if self.around_system:
            before, after = self.around_system
            said = f"{_literal(before.removeprefix(start))}{{{{ {system} }}}}{_literal(after)}"
            if self.system_goes_last:
                is_last = "eq (len (slice $.Messages $at)) 1"
                inserted = f"{{{{ if and {system} ({is_last}) }}}}{said}{{{{ end }}}}"
            else:
                opening = f"{{{{ if {system} }}}}{said}{{{{ else }}}}{opening}{{{{ end }}}}"
        return (
            opening + "{{ range $at, $message := .Messages }}"
            '{{ if eq .Role "user" }}' + inserted + "{{ .Content }}"
            '{{ else if eq .Role "assistant" }}'
            + (_literal(self.before_answer) + "{{ .Content }}" + _literal(self.after_answer))
            + "{{ end }}{{ end }}"
            + _literal(self.invitation)
        )


def settings(context: int, stops: list[str], generation: dict[str, Any]) -> list[tuple[str, Any]]:
    """Left to itself, Ollama samples, and penalises every token that the text already has."""
    sampling = {"temperature": 0}
    if generation.get("do_sample"):
        sampling = {name: generation[name] for name in SAMPLING if generation.get(name) is not None}
    return [
        ("num_ctx", context),
        *(("stop", token) for token in stops),
        ("repeat_penalty", generation.get("repetition_penalty") or 1),
        *sampling.items(),
    ]


def modelfile(
    file: str, form: PromptFormat | None, start: str, system: str | None, settings: list[Any]
) -> str:
    """With no `form`, the prompt goes to the model as it is."""
    lines = [f'FROM "./{file}"']
    expression = "$.System"
    if form and system and _can_quote(system):
        lines.append(f'SYSTEM """{system}"""')
    elif system:
        expression = f"(or $.System {_go_string(system)})"
    template = form.go_template(start, expression) if form else "{{ .Prompt }}"
    lines.append(f'TEMPLATE """{template}"""')
    for name, value in settings:
        if not isinstance(value, str):
            lines.append(f"PARAMETER {name} {value}")
        elif _can_quote(value):
            lines.append(f'PARAMETER {name} """{value}"""')
    return "\n".join(lines) + "\n"


def _can_quote(text: str) -> bool:
    """A Modelfile has triple quotes, and no way to escape them."""
    return '""' not in f'"{text}"' and text.replace("\n", "").isprintable()


def _literal(text: str) -> str:
    plain = not text or (_can_quote(text) and "{" not in text)
    return text if plain else f"{{{{ {_go_string(text)} }}}}"


def _go_string(text: str) -> str:
    return '"' + json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', r"\u0022") + '"'
