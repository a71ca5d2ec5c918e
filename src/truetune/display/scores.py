"""The scores of `eval`, the tuned model's beside the base's."""

from typing import Any

from rich.table import Table
from rich.text import Text

from truetune.display import wording
from truetune.display.screen import Screen, text

SHARES = {
    "exact_match": "exact match",
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "tool_name_accuracy": "tool names",
    "tool_argument_accuracy": "tool arguments",
}
COUNTS = {"rows": "row", "answers": "answer", "tool_answers": "tool-calling answer"}
WIDEST_GRID, MOST_MIX_UPS = 8, 10
Confusion = dict[str, dict[str, int]]


def show_scores(screen: Screen, result: dict[str, dict[str, Any]]) -> None:
    tuned, both = result["tuned"], result.values()
    counts = (wording.counted(tuned[key], noun) for key, noun in COUNTS.items() if key in tuned)
    screen.say(text(", ".join(counts), "bold"))
    lines = [["loss", *(wording.loss(each["loss"]) for each in both)]]
    lines += [
        [SHARES[key], *(f"{each[key]:.1%}" for each in both)] for key in SHARES if key in tuned
    ]
    if any(each.get("cut_off") for each in both):
        lines.append(["cut off", *(f"{each['cut_off']:,}" for each in both)])
    screen.print(_table(["", *result], lines))
    if "confusion" in tuned:
        _show_confusion(screen, tuned["confusion"])


def _show_confusion(screen: Screen, confusion: Confusion) -> None:
    labels = list(dict.fromkeys([*confusion, *(b for row in confusion.values() for b in row)]))
    if len(labels) <= WIDEST_GRID:
        title, heads = "The tuned model's labels, by true label", ["", *labels]
        lines = [[a, *(f"{row.get(b, 0):,}" for b in labels)] for a, row in confusion.items()]
    else:
        title = "The tuned model's commonest mistakes (--json has the whole table)"
        heads = ["true", "predicted", "rows"]
        cells = [(a, b, n) for a, row in confusion.items() for b, n in row.items() if a != b]
        cells.sort(key=lambda cell: -cell[2])
        lines = [[a, b, f"{n:,}"] for a, b, n in cells[:MOST_MIX_UPS]]
    if lines:
        screen.say(Text(), Text(title, "bold"))
        screen.print(_table(heads, lines))


def _table(heads: list[str], lines: list[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for at, head in enumerate(heads):
        table.add_column(text(head), justify="right" if at else "left", overflow="fold")
    for line in lines:
        table.add_row(*map(text, line))
    return table
