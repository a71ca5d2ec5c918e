"""The settings that were derived from the data, each with its reason."""

from collections.abc import Iterator

from truetune.data.build import Built
from truetune.data.labels import listed
from truetune.data.setup import KINDS, Setup
from truetune.data.template import TODAY
from truetune.progress import Choice


def data_choices(setup: Setup, built: Built) -> Iterator[Choice]:
    """Each value is one that its option takes back, to the same effect."""
    options, facts = setup.options, built.facts
    rows = KINDS[setup.kind]
    if facts.labels:
        rows += f", of {len(facts.labels):,} classes: {listed(facts.labels)}"
    elif built.tally.classes:
        rows = "texts with labels; each label is trained as the answer of a chat"
    yield Choice("task", setup.task, f"the rows are {rows}")

    if any(columns := facts.columns):
        why = "as given" if options.columns == columns[0] else "from the columns' names and values"
        if len(columns) > 1:
            ways = (",".join(f"{role}={name}" for role, name in way.items()) for way in columns[:3])
            why = f"row by row, {' or '.join(ways)}"
        if facts.unused_columns:
            why += f"; not used: {', '.join(facts.unused_columns)}"
        yield Choice("columns", columns[0] if len(columns) == 1 else options.columns, why)

    if form := setup.saved_form(facts.thinks):
        yield Choice("chat_template", *setup.template[1:])
        arguments, given = form.template.arguments, options.template_args or {}
        reasons = {
            TODAY: "the template writes the date, which is fixed so that inference matches",
            "bos_token": "the tokenizer has no start token",
        }
        thinking = f"the data has {'' if facts.thinks else 'no '}reasoning"
        whys = ("as given" if name in given else reasons.get(name, thinking) for name in arguments)
        if arguments:
            yield Choice("template_args", arguments, "; ".join(dict.fromkeys(whys)))

    if options.max_length != setup.max_length:
        whole = setup.max_length == setup.vocabulary.context
        why = "the model's context" if whole else "the usual window for text"
        yield Choice("max_length", setup.max_length, why)
