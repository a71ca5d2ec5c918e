"""The commands that use a finished run."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from truetune import api
from truetune.display import predictions
from truetune.display.scores import show_scores
from truetune.display.screen import Screen
from truetune.display.terminal import Terminal
from truetune.display.wording import printable
from truetune.findings import UsageError

NEW_CHAT = "/new"


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Columns = Annotated[
    str | None, _text("ROLE=NAME,...", "Default: the run's, or else from the column names.")
]
System = Annotated[
    str | None, _text("TEXT", "A system prompt for rows that have none. Default: the run's.")
]
BadRows = Annotated[str | None, _text("stop|drop", "As in train. Default: the run's.")]
Overlong = Annotated[str | None, _text("stop|drop|truncate", "As in train. Default: the run's.")]
MaxLength = Annotated[str | None, _text("N", "As in train. Default: the run's.")]
Device = Annotated[str | None, _text("cuda|cpu|mps", "Default: an accelerator if there is one.")]
Precision = Annotated[str | None, _text("fp32|bf16|fp16", "Default: as in train.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that the model brings.")
]
MaxNewTokens = Annotated[
    int | None, _text("N", "The most tokens in an answer. Default: twice the data's longest.")
]


def evaluate(
    context: typer.Context,
    run: Run,
    data: Annotated[
        str | None,
        typer.Argument(metavar="[DATA]", help="Rows with answers. Default: the held-out ones."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    answer_pattern: Annotated[
        str | None, _text("REGEX", "Compare only its last match in each answer, or its group.")
    ] = None,
    limit: Annotated[int | None, _text("N", "Evaluate on a seeded sample of N rows.")] = None,
    max_new_tokens: MaxNewTokens = None,
    columns: Columns = None,
    system: System = None,
    max_length: MaxLength = None,
    overlong: Overlong = None,
    bad_rows: BadRows = None,
    device: Device = None,
    precision: Precision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score the tuned model beside its base: loss, exact match, accuracy, F1."""
    result = api.evaluate(observer=context.obj, **_without(context.params, "as_json"))
    if as_json:
        Screen().verbatim([json.dumps(result, indent=2)])
    else:
        show_scores(Screen(), result)


def predict(
    context: typer.Context,
    run: Run,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Rows; they need no answers.")],
    out: Annotated[
        Path | None, _text("FILE", "A new .jsonl or .csv file. Default: standard output.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    columns: Columns = None,
    system: System = None,
    max_length: MaxLength = None,
    overlong: Overlong = None,
    bad_rows: BadRows = None,
    device: Device = None,
    precision: Precision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Give an answer or a label for each row, in order."""
    if out:
        predictions.refuse_unfit(out)
    options = _without(context.params, "data", "out", "max_new_tokens")
    tuned = api.load(observer=context.obj, **options)
    rows = tuned.predictions(data, max_new_tokens=max_new_tokens)
    if out:
        predictions.write(out, rows, tuned.labels)
        context.obj.stage(f"Wrote {out}")
    else:
        Screen().verbatim(map(predictions.json_line, rows))


def chat(
    context: typer.Context,
    run: Run,
    prompt: Annotated[
        str | None, _text("TEXT", "Answer this and end. Default: each line that you type.")
    ] = None,
    system: Annotated[str | None, _text("TEXT", "The system prompt. Default: the run's.")] = None,
    max_new_tokens: MaxNewTokens = None,
    device: Device = None,
    precision: Precision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Talk to the tuned model."""
    tuned = api.load(observer=context.obj, **_without(context.params, "prompt", "max_new_tokens"))

    def say(messages: str | list[dict[str, Any]]) -> str:
        answer = tuned.chat(messages, max_new_tokens=max_new_tokens, on_text=_stream)
        _stream("\n")
        return answer

    if prompt is not None:
        say(prompt)
    else:
        tuned.require_answers()
        _ = tuned.model  # loads it now, and not after the first question
        _converse(say, context.obj, remembers=tuned.converses)


def _converse(say: Callable[[Any], str], terminal: Terminal, *, remembers: bool) -> None:
    typed, history = sys.stdin.isatty(), list[dict[str, Any]]()
    if typed:
        terminal.stage(f"Type a message. {NEW_CHAT} starts afresh, and Ctrl-D ends.")
    for line in _lines("> " * typed):
        if line == NEW_CHAT or not remembers:
            history = []
        if not line.strip() or line == NEW_CHAT:
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": say(asked)}]
        except UsageError as error:
            if not history:
                raise
            terminal.failed(f"{error} {NEW_CHAT} starts afresh.")


def _lines(cue: str) -> Iterator[str]:
    try:
        yield from iter(partial(input, cue), None)
    except EOFError:
        return
    except UnicodeDecodeError:
        raise UsageError("The input is not UTF-8 text.") from None


def _stream(piece: str) -> None:
    print(printable(piece), end="", flush=True)


def _without(parameters: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if name not in names}
