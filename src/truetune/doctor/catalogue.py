"""The page of each finding's code, from catalogue.toml: for `explain CODE` and for the docs."""

import tomllib
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

REGENERATE = "python -m truetune.doctor.catalogue > docs/findings.md"
INTRODUCTION = f"""\
<!-- Made from src/truetune/doctor/catalogue.toml by: {REGENERATE} -->
# Findings

Every finding has one of these codes, and `truetune explain CODE` prints its page. An `error` stops
`train` and gives exit status 1; a `warning` or a `note` does not. A finding is `confirmed` only
after an experiment.
"""


@dataclass(frozen=True)
class Page:
    group: str
    code: str
    what: str
    why: str
    fix: str

    def sections(self) -> dict[str, str]:
        return {"What it means": self.what, "How it comes about": self.why, "What to do": self.fix}


@cache
def pages() -> dict[str, Page]:
    groups = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {
        code: Page(group, code, **{name: " ".join(words.split()) for name, words in parts.items()})
        for group, codes in groups.items()
        for code, parts in codes.items()
    }


def document() -> str:
    groups = {name: list(own) for name, own in groupby(pages().values(), lambda page: page.group)}
    parts = [INTRODUCTION, "| group | codes |\n|---|---|"]
    for name, own in groups.items():
        parts[-1] += f"\n| {name} | {', '.join(f'[{p.code}](#{p.code})' for p in own)} |"
    parts[-1] += "\n"
    for name, own in groups.items():
        parts.append(f"## {name}\n")
        for page in own:
            parts.append(f"### {page.code}\n\n{page.what}\n")
            parts.append(f"- **Cause.** {page.why}\n- **Fix.** {page.fix}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(document(), end="")
