"""Which column plays which role, and what to tell the user if the names do not settle it."""

import shlex
from collections.abc import Mapping, Sequence

from truetune.data import names
from truetune.data.names import normal
from truetune.data.shapes import Fields, Shape
from truetune.kinds import COLUMN_ROLES


class UnclearShape(Exception):
    """The message says what is unclear. `columns` is the likeliest value for --columns."""

    def __init__(self, problem: str, columns: str = "") -> None:
        super().__init__(problem)
        self.columns = columns


class _Columns:
    """A row's columns, as they are handed out to roles."""

    def __init__(self, keys: Sequence[str], given: Mapping[str, str]) -> None:
        self.roles = {role: _resolve(name, keys, role) for role, name in given.items()}
        taken = {key for used in self.roles.values() for key in used}
        if len(set(self.roles.values())) < len(set(given.values())):
            raise UnclearShape("two roles in --columns come to the same column")
        self.free = {normal(key): key for key in reversed(keys) if key not in taken}

    def has(self, role: str, usual: Sequence[str]) -> bool:
        return role in self.roles or any(name in self.free for name in usual)

    def take(self, role: str, usual: Sequence[str]) -> bool:
        if role not in self.roles and (name := next((n for n in usual if n in self.free), None)):
            self.roles[role] = (self.free.pop(name),)
        return role in self.roles

    def take_text(self) -> bool:
        """What a classifier reads: a text, or else a prompt with its material."""
        self.rename("prompt", "text")
        if not self.take("text", names.TEXT) and self.take("text", names.PROMPT):
            self.roles["text"] = _with_context(self.roles["text"], self.free, derived=True)
        return "text" in self.roles

    def rename(self, role: str, new: str) -> None:
        if role in self.roles and new not in self.roles:
            self.roles[new] = self.roles.pop(role)


def recognise(keys: Sequence[str], given: Mapping[str, str], task: str | None) -> Shape:
    """From the names of a row's columns, and the user's --columns and --task."""
    columns = _Columns(keys, given)
    roles, free, take, has = columns.roles, columns.free, columns.take, columns.has
    if not given and task != "classify" and take("ids", names.IDS):
        take("labels", ["labels"])
        take("attention flags", ["attentionmask"])
        take("target flags", ["completionmask", "assistantmasks", "lossmask"])
        return Shape("tokens", roles)
    if task == "text" or (given.keys() == {"text"} and task != "classify"):
        if not take("text", names.TEXT):
            raise UnclearShape(
                "--task text needs a column of text. (To train on all of a chat, leave that out "
                "and add --train-on all)"
            )
        return Shape("text", {"text": roles["text"]})
    if task == "classify":
        columns.rename("answer", "label")
        if not (take("label", names.LABEL + names.ANSWER) and columns.take_text()):
            raise UnclearShape("--task classify needs a column of text and one of labels")
        take("system", names.SYSTEM)
        return Shape("labels", roles)
    if not roles.keys() & {"answer", "label", "messages"}:
        _refuse_preferences(free)
    take("system", names.SYSTEM)
    take("tools", names.TOOLS)
    take("media", names.MEDIA)
    if not roles.keys() & {"prompt", "text", "label"} and take("messages", names.MESSAGES):
        take("system", ["context"])
        if "answer" not in roles:
            take("reply", names.ANSWER)
        take("verdict", names.VERDICT)
        return Shape("messages", roles)
    if "label" not in roles and has("answer", names.ANSWER):
        columns.rename("text", "prompt")
        derived = "prompt" not in roles
        # Beside a text, "target" is a class, and so is "label" whatever else there is.
        classes = "answer" not in roles and free.keys() & {"target", "label"}
        if take("prompt", names.PROMPT + (() if classes else names.TEXT)):
            if "answer" not in roles:
                _refuse_rivals(free)
            take("answer", names.ANSWER)
            if derived:
                _refuse_provenance(roles, free)
            if normal(roles["answer"][0]) == "completion":
                take("verdict", names.VERDICT)
            take("reasoning", names.REASONING)
            take("history", ["history"])
            return Shape("pairs", roles | {"prompt": _with_context(roles["prompt"], free, derived)})
    if has("label", names.LABEL) and columns.take_text():
        take("label", names.LABEL)
        return Shape("labels", roles)
    chatty = free.keys() & {*names.PROMPT, *names.ANSWER, "role"} - {*names.PROVENANCE}
    if not given and not chatty and take("text", names.TEXT[: 3 if len(keys) > 1 else None]):
        return Shape("text", {"text": roles["text"]})
    raise UnclearShape("the columns' names do not say which is the prompt and which the answer")


def _resolve(name: str, keys: Sequence[str], role: str) -> tuple[str, ...]:
    """A column by its name or its number. A prompt or text may join several, as in a+b."""

    def find(part: str) -> str | None:
        found = [key for key in keys if key == part] or [
            k for k in keys if normal(k) == normal(part)
        ]
        if not found and part.isdecimal() and 0 < int(part) <= len(keys):
            return keys[int(part) - 1]
        return found[0] if found else None

    parts = [name] if find(name) or role not in ("prompt", "text") else name.split("+")
    columns = [find(part) for part in parts]
    if None in columns:
        raise UnclearShape(f"there is no column {parts[columns.index(None)]!r}")
    return tuple(filter(None, columns))


def _with_context(prompt: tuple[str, ...], free: dict[str, str], derived: bool) -> tuple[str, ...]:
    """An instruction comes before its input, and a question after its passage."""
    instruction = normal(prompt[0]) == "instruction"
    usual = names.CONTEXT if derived else ["input"] if instruction and len(prompt) == 1 else []
    if derived and instruction:
        usual = (*usual, "question", "query")
    context = tuple(free[name] for name in usual if name in free)
    choices = tuple(free[name] for name in ("choices", "options") if derived and name in free)
    return (prompt + context if instruction else context + prompt) + choices


def _refuse_preferences(free: dict[str, str]) -> None:
    for chosen, rejected in names.PREFERENCES.items():
        if chosen in free and rejected in free:
            prompted = free.keys() & {*names.PROMPT, *names.MESSAGES}
            raise UnclearShape(
                "the rows are preference pairs, of which truetune can train on the chosen answers",
                f"{'answer' if prompted else 'messages'}={free[chosen]}",
            )


def _refuse_rivals(free: dict[str, str]) -> None:
    rivals = [free[name] for name in names.ANSWER if name in free]
    if len(rivals) > 1:
        raise UnclearShape(f"each of {rivals} could be the answer", f"answer={rivals[0]}")


def _refuse_provenance(roles: dict[str, tuple[str, ...]], free: dict[str, str]) -> None:
    (prompt,), (answer,) = roles["prompt"], roles["answer"]
    text = next((free[n] for n in names.TEXT if n in free and n != "comment"), None)
    if text and normal(prompt) in names.PROVENANCE and normal(answer) != "assistant":
        both = f"text={text},label=" if normal(answer) in names.LABEL else f"prompt={text},answer="
        raise UnclearShape(f"each of {[text, prompt]} could be the prompt", both + answer)


def by_values(rows: Sequence[Fields]) -> dict[str, str]:
    """Roles for a table with no header, if it is clearly one column of classes and one of text."""
    if list(rows[0]) != ["1", "2"] or len(rows) < 20:
        return {}
    cells = {key: [str(row.get(key, "")) for row in rows] for key in rows[0]}
    kinds = {key: len(set(column)) for key, column in cells.items()}
    label, text = sorted(kinds, key=kinds.__getitem__)
    length = {key: sum(map(len, column)) / len(rows) for key, column in cells.items()}
    clear = kinds[label] * 4 <= kinds[text] and length[label] < min(40, length[text])
    return {"text": text, "label": label} if clear else {}


def advice(name: str, row: Fields, unclear: UnclearShape, task: str | None, *, table: bool) -> str:
    """The columns with a sample each, and the line to add."""
    samples = "".join(f"\n  {key[:60]!r}: {repr(row[key])[:70]}" for key in list(row)[:30])
    texts = [key for key in row if isinstance(row[key], str) and not row[key].isdecimal()]
    usable = [key for key in row if normal(key) not in ("id", "idx", "index")] or list(row)
    pair = (texts if len(texts) > 1 and texts[0] in usable else usable)[:2]
    both = ("text", "label") if task == "classify" else ("prompt", "answer")
    roles = both if len(pair) > 1 else ("text",)
    numbers = ",".join(f"{r}={list(row).index(k) + 1}" for r, k in zip(roles, pair, strict=False))
    named = ",".join(f"{role}={key}" for role, key in zip(roles, pair, strict=False))
    if any("," in key or len(key) > 40 for key in pair):
        named = numbers
    text = f"In {name}, {unclear}. Its columns, with a sample of each:{samples}\n"
    if unclear.columns:
        return f"{text}Add: --columns {shlex.quote(unclear.columns)}"
    text += f"Name the columns' roles ({', '.join(COLUMN_ROLES)}), for instance: "
    text += f"--columns {shlex.quote(named)}"
    if table and named != numbers:
        text += f"\nIf the first line is a row and no header, give numbers: --columns {numbers}"
    return text
