"""Write the data of examples 2 to 5, from model-written patterns and a fixed seed."""

import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

Rows = Iterator[dict[str, str | int]]
WORDS = ["apple", "river", "stone", "cloud", "maple", "tiger", "lemon", "chair", "night", "piano"]
draw = random.Random(0)


def instructions() -> Rows:
    """Three sources, one after the other. Only the first has a system prompt."""
    for a, b in draw.sample(list(itertools.product(range(2, 12), repeat=2)), 24):
        row = {"instruction": "Add the numbers.", "input": f"{a}, {b}", "output": str(a + b)}
        yield {"system": "Answer with a number alone.", **row}
    pairs = draw.sample(list(itertools.permutations(WORDS, 2)), 48)
    for a, b in pairs[:24]:
        yield {"instruction": "Swap the words.", "input": f"{a} {b}", "output": f"{b} {a}"}
    for a, b in pairs[24:]:
        title = f"The {a.title()} and the {b.title()}"
        yield {"instruction": f"Name a tale of {a} and {b}.", "input": "", "output": title}


def logbook() -> Rows:
    for day in range(1, 61):
        wind = draw.choice(["north", "south", "east", "west"])
        sea = draw.choice(["calm", "choppy", "rough"])
        lamp = "all night" if sea == "rough" else "until dawn"
        yield {
            "text": f"Day {day}. Wind from the {wind}, sea {sea}. {draw.randint(2, 9)} ships "
            f"passed the lighthouse. The lamp burned {lamp}."
        }


def renames() -> Rows:
    for a, b in draw.sample(list(itertools.permutations(WORDS, 2)), 80):
        yield {"input": f"int {a}_{b};", "output": f"int {a}{b.title()};"}


def defects() -> Rows:
    """A function has a defect if it reads past its array, or uses memory after freeing it."""
    for name, broken in itertools.product(WORDS, (0, 1) * 2):
        size, test = draw.randint(2, 999), "<=" if broken else "<"
        loop = f"for (int i = 0; i {test} {size}; i++) sum += a[i];"
        function = f"int sum_{name}(int a[{size}]) {{ int sum = 0; {loop} return sum; }}"
        yield {"func": function, "target": broken}
        steps = ["free(p);", f"p[0] = {size};"][:: 1 if broken else -1]
        yield {"func": f"void end_{name}(int *p) {{ {' '.join(steps)} }}", "target": broken}


def write(name: str, rows: Iterable[object]) -> None:
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path(__file__).with_name(f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    for make in (instructions, logbook, renames, defects):
        write(make.__name__, make())
