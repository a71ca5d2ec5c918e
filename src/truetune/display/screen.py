"""An output stream on which users' text stays text, and whose reader may go away."""

import os
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from truetune.display.wording import printable

UNWRAPPED = 10**9


class Screen(Console):
    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def say(self, *lines: Text) -> None:
        """Print lines as they are: a path or a command can be copied whole."""
        self.print(Text("\n").join(lines), soft_wrap=True)

    def hang(self, label: Text, body: Text) -> Text:
        """`body` beside `label`, its further lines indented. Lines are wrapped for people only."""
        seen = self.is_terminal or self.is_jupyter
        lines = body.wrap(self, max(self.width - label.cell_len, 20) if seen else UNWRAPPED)
        for line in lines:
            line.rstrip()
        return Text.assemble(label, Text("\n" + " " * label.cell_len).join(lines))

    def verbatim(self, lines: Iterable[str]) -> None:
        """Print lines for a program to read."""
        try:
            self.file.writelines(line + "\n" for line in lines)
            self.file.flush()
        except BrokenPipeError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        """Carry on unheard. A closed pipe costs neither a run nor its exit status."""
        self.quiet = True
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


def text(words: object, style: str = "") -> Text:
    return Text(printable(str(words)), style)
