"""A training sequence with its targets highlighted, in colour and between marks."""

from rich.text import Text

from truetune.display import wording
from truetune.display.screen import Screen, text
from truetune.progress import ShownRow

TARGET = "bold green"
LEFT_OUT = "italic cyan"
KEPT_PIECES = 3
KEPT_CHARACTERS = 160
KEPT_LINES = 5
"""What a brief row keeps: so many pieces at each end, and so much at each end of a piece."""


def highlighted(screen: Screen, row: ShownRow, *, brief: bool = False) -> list[Text]:
    """A heading and the row. A brief row loses middles, since targets go wrong at edges."""
    opening, closing = "⟦⟧" if screen.encoding.startswith("utf") else ("[[", "]]")
    targets = sum(label != -100 for label in row.labels)
    heading = Text.assemble(
        (f"Row {row.row}", "bold"),
        f": {wording.counted(len(row.input_ids), 'token')}, {targets:,} of them ",
        (f"{opening}trained{closing}", TARGET),
    )
    if row.label is not None:
        label = Text.assemble(opening, text(row.label), closing, style=TARGET)
        count = wording.counted(len(row.input_ids), "token")
        heading = Text.assemble((f"Row {row.row}", "bold"), f": {count}, with the label ", label)
    pieces = []
    for words, trained in row.pieces:
        piece = _shortened(words) if brief else text(words)
        pieces.append(Text.assemble(opening, piece, closing, style=TARGET) if trained else piece)
    if brief and len(pieces) > 2 * KEPT_PIECES + 1:
        middle = row.pieces[KEPT_PIECES:-KEPT_PIECES]
        pieces[KEPT_PIECES:-KEPT_PIECES] = [_gap(sum(len(words) for words, _ in middle))]
    return [heading, screen.hang(Text("  "), Text().join(pieces))]


def _shortened(words: str) -> Text:
    head = "\n".join(words[:KEPT_CHARACTERS].split("\n")[:KEPT_LINES])
    tail = "\n".join(words[-KEPT_CHARACTERS:].split("\n")[-KEPT_LINES:])
    left_out = len(words) - len(head) - len(tail)
    if left_out < KEPT_CHARACTERS // 2:
        return text(words)
    return Text.assemble(text(head), _gap(left_out), text(tail))


def _gap(characters: int) -> Text:
    return Text(f" ...{wording.counted(characters, 'more character')}... ", LEFT_OUT)
