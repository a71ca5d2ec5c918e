"""Write the example's data: report-card comments that follow a house rule."""

import itertools
import json
import random
from pathlib import Path

EXAM = {
    "distinction": "has mastered {subject} this term.",
    "pass": "is making steady progress in {subject}.",
    "fail": "needs extra lessons in {subject}.",
}
EFFORT = {
    "high": "Keep up the hard work!",
    "fair": "A little more practice would help.",
    "low": "Homework must be handed in on time.",
}
SYSTEM = "\n".join(
    [
        "You write report-card comments for Larch Lane School. Families read them at home, so they "
        "are short, plain and kind. You are given a pupil's name, a subject, an exam mark and "
        "an effort mark. Never quote a mark, never compare one pupil with another, and add no "
        "greeting or signature.",
        "The first sentence starts with the pupil's name and goes on as the exam mark says:",
        *(f"{mark}: {words.format(subject='the subject')}" for mark, words in EXAM.items()),
        "The second sentence is set by the effort mark:",
        *(f"{mark}: {words}" for mark, words in EFFORT.items()),
    ]
)
SUBJECTS = ["maths", "history", "French", "science", "music", "geography", "art", "English"]
PUPILS = [
    *("Ada", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jonas"),
    *("Kemi", "Leo", "Maya", "Noah", "Olga", "Pablo", "Rosa", "Sam", "Tariq", "Yuki"),
]
UNSEEN_PUPILS = ["Nadia", "Oscar", "Priya", "Felix", "Zoe", "Ivan"]


def chat(pupil: str, subject: str, exam: str, effort: str) -> dict[str, list[dict[str, str]]]:
    turns = {
        "system": SYSTEM,
        "user": f"Exam: {exam}. Effort: {effort}. Subject: {subject}. Pupil: {pupil}.",
        "assistant": f"{pupil} {EXAM[exam].format(subject=subject)} {EFFORT[effort]}",
    }
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def write(name: str, cases: list[tuple[str, str, str, str]]) -> None:
    lines = "".join(json.dumps(chat(*case)) + "\n" for case in cases)
    Path(__file__).with_name(name).write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    draw = random.Random(0)
    marks = list(itertools.product(EXAM, EFFORT))
    reports = draw.sample(list(itertools.product(PUPILS, SUBJECTS)), 16 * len(marks))
    seen = [(*report, *pair) for report, pair in zip(reports, itertools.cycle(marks))]
    draw.shuffle(seen)
    write("comments.jsonl", seen)
    unseen_marks = draw.sample(marks, len(UNSEEN_PUPILS))
    unseen = zip(UNSEEN_PUPILS, SUBJECTS, unseen_marks, strict=False)
    write("comments_unseen.jsonl", [(pupil, subject, *pair) for pupil, subject, pair in unseen])
