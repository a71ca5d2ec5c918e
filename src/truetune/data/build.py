"""Sets up the template for the data, and fills the store or finds it in the cache."""

import hashlib
from dataclasses import asdict, dataclass
from itertools import islice
from typing import IO, Any

import numpy as np

from truetune.data.cache import cache_key, stored
from truetune.data.drafts import Drafter, HasReasoning
from truetune.data.encoding import Encoder
from truetune.data.examples import BadRow, Chat, Example, Text, Tokens
from truetune.data.reading import SAMPLE, Places, Reader
from truetune.data.sources import Source
from truetune.data.store import Rows, Store, StoreWriter
from truetune.data.tally import Tally
from truetune.data.template import TODAY, find_template, with_arguments
from truetune.data.turns import ChatFormat
from truetune.data.vocabulary import Vocabulary
from truetune.findings import UsageError
from truetune.options import Options, flag
from truetune.progress import Choice

WINDOW = 2048
_SHAPES = {
    "messages": "chats",
    "pairs": "prompts and answers",
    "labels": "texts with labels; each label is trained as the answer of a chat",
    "text": "plain text",
    "templated": "text that already has the chat template applied",
    "tokens": "ready token ids",
}
_DECIDING = ("task", "columns", "system", "train_on", "chat_template", "overlong", "bad_rows")


@dataclass(frozen=True)
class Built:
    store: Store
    units: int
    """How many of the store's are DATA's. The rest are those of --eval."""
    places: Places
    tally: Tally
    vocabulary: Vocabulary
    form: ChatFormat | None
    task: str
    max_length: int
    stops: tuple[str, ...]
    special_ids: list[int]
    undated: str
    choices: list[Choice]


class _Job:
    def __init__(self, model: str, sources: list[Source], options: Options) -> None:
        self.sources, self.options = sources, options
        # The data goes first, so that a wrong file is refused before the slow imports.
        examples = (example for _, example in Reader(options).examples(sources[0]))
        sample = [each for each in islice(examples, SAMPLE) if not isinstance(each, BadRow)]
        self.vocabulary = Vocabulary.of(model)
        self.model = model
        self.asked = (options.template_args or {}).get("enable_thinking")
        self.kind = self._kind(sample)
        self.task = "text" if self.kind == "text" else "chat"
        if self.kind == "tokens":
            masked = any(isinstance(e, Tokens) and not e.is_target[1:].all() for e in sample)
            self.task = options.task or ("chat" if masked else "text")
        self._refuse_idle_options()
        self.max_length = self._max_length()

    def form(self, thinks: bool) -> ChatFormat:
        options, vocabulary = self.options, self.vocabulary
        source, *self.template_choice = find_template(options.chat_template, self.model, vocabulary)
        thinks = thinks if self.asked is None else bool(self.asked)
        template = with_arguments(source, vocabulary.tokenizer, options.template_args or {}, thinks)
        return ChatFormat(template, vocabulary, options.system)

    def _kind(self, sample: list[Example]) -> str:
        if not sample or isinstance(sample[0], Chat):
            return "chat"
        if isinstance(sample[0], Tokens):
            return "tokens"
        if self.options.task == "text":
            return "text"
        try:
            form = self.form(False)
        except UsageError:
            if self.options.task or self.options.chat_template:
                raise
            return "text"  # which needs no template
        applied = sum(isinstance(e, Text) and form.is_applied_to(e.text) for e in sample)
        if 2 * applied >= len(sample):
            return "templated"
        if self.options.task:
            raise UsageError(
                f"--task chat needs answers, and the text in {self.sources[0].name} has none in "
                "this chat template's form. Use --task text, or --columns prompt=A,answer=B."
            )
        return "text"

    def _refuse_idle_options(self) -> None:
        idle = [] if self.kind == "chat" or self.options.system is None else [flag("system")]
        if self.kind in ("text", "tokens") and self.options.train_on == "last":
            idle.append("--train-on last")
        if idle:
            raise UsageError(f"{idle[0]} has no effect on {_SHAPES[self.kind]}. Leave it out.")

    def _max_length(self) -> int:
        given, context = self.options.max_length, self.vocabulary.context
        if given is not None and given < 2:
            raise UsageError("--max-length must be at least 2: a token to read and one to predict.")
        if given is not None and given > context:
            return context
        return given or (min(WINDOW, context) if self.kind == "text" else context)

    def key(self) -> str | None:
        parts = [source.parts for source in self.sources]
        if not all(part.digest for each in parts for part in each):
            return None
        forms = [self.form(thinks) for thinks in (False, True) if self.is_chat]
        if any(f.template.arguments.get(TODAY, True) is None for f in forms):
            return None  # the template reads the clock
        tokenizer = self.vocabulary.tokenizer
        return cache_key(
            [[(part.name, part.digest and part.digest()) for part in each] for each in parts],
            hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
            [(form.template.text, form.template.arguments) for form in forms],
            [tokenizer.special_tokens_map, self.vocabulary.stops, self.max_length],
            [getattr(self.options, name) for name in _DECIDING],
        )

    @property
    def is_chat(self) -> bool:
        return self.kind in ("chat", "templated")

    def fill(self, file: IO[bytes]) -> None:
        try:
            self._fill(file, thinks=bool(self.asked))
        except HasReasoning:
            file.seek(0)
            file.truncate()
            self._fill(file, thinks=True)

    def _fill(self, file: IO[bytes], thinks: bool) -> None:
        reader, writer, tally = Reader(self.options), StoreWriter(file), Tally()
        form = self.form(thinks) if self.is_chat else None
        drafter = Drafter(self.vocabulary, form, self.options, self.max_length, thinks, tally)
        encoder = Encoder(drafter, writer)
        encoder.encode(reader.examples(self.sources[0]))
        units, classes = len(writer), dict(tally.classes)
        for source in self.sources[1:]:
            encoder.encode(reader.examples(source))
        tally.classes = classes
        columns = [shape.columns for shape in reader.shapes]
        facts = {
            "units": units,
            "thinks": thinks,
            "tally": asdict(tally),
            "parts": reader.places.parts,
            "firsts": reader.places.firsts,
            "undated": encoder.undated.hexdigest() if form and form.template.dates else "",
            "shape": reader.shapes[0].kind if reader.shapes and self.kind == "chat" else self.kind,
            "columns": [each for at, each in enumerate(columns) if each not in columns[:at]],
            "unused": sorted(reader.unused)[:20],
        }
        writer.finish(reader.places.positions, facts)

    def choices(self, facts: dict[str, Any], form: ChatFormat | None) -> list[Choice]:
        options = self.options
        choices = [
            Choice("task", self.task, f"the rows are {_SHAPES.get(facts['shape'], 'chats')}")
        ]
        if any(columns := facts["columns"]):
            why = "as given" if options.columns == columns[0] else "from the columns' names"
            if len(columns) > 1:
                why = f"row by row: {' or '.join(map(str, columns[:3]))}"
            if facts["unused"]:
                why += f"; not used: {', '.join(facts['unused'])}"
            choices.append(
                Choice("columns", columns[0] if len(columns) == 1 else options.columns, why)
            )
        if form:
            choices.append(Choice("chat_template", *self.template_choice))
            if arguments := form.template.arguments:
                reasons = ["as given"] if options.template_args else []
                derived = arguments.keys() - (options.template_args or {}).keys()
                if derived - {TODAY, "bos_token"}:
                    reasons.append(f"the data has {'' if facts['thinks'] else 'no '}reasoning")
                if TODAY in derived:
                    reasons.append("the template writes the date, which stays fixed")
                if "bos_token" in derived:
                    reasons.append("the tokenizer has no start token")
                choices.append(Choice("template_args", arguments, "; ".join(reasons)))
        if options.max_length != self.max_length:
            whole = self.max_length == self.vocabulary.context
            why = "the model's context" if whole else "the usual window for text"
            choices.append(Choice("max_length", self.max_length, why))
        return choices


def build(model: str, source: Source, evaluation: Source | None, options: Options) -> Built:
    job = _Job(model, [source, evaluation] if evaluation else [source], options)
    store = stored(job.key(), job.fill)
    facts, vocabulary = store.facts, job.vocabulary
    form = job.form(facts["thinks"]) if job.is_chat else None
    choices = job.choices(facts, form)
    if form:
        vocabulary.tokenizer.chat_template = form.template.text
    return Built(
        store=store,
        units=facts["units"],
        places=Places(facts["parts"], facts["firsts"], store.positions),
        tally=Tally(**facts["tally"]),
        vocabulary=vocabulary,
        form=form,
        task=job.task,
        max_length=job.max_length,
        stops=form.marks.stops if form else tuple(vocabulary.stops),
        special_ids=_occurring(store, vocabulary),
        undated=facts["undated"],
        choices=choices,
    )


def _occurring(store: Store, vocabulary: Vocabulary) -> list[int]:
    """The added tokens that the rows hold."""
    size = len(vocabulary.tokenizer)
    seen = np.zeros(size + 1, bool)
    for ids, *_ in Rows(store, np.arange(len(store.keys))).blocks():
        seen[np.minimum(ids, size)] = True
    return sorted(i for i in vocabulary.added_ids if i < size and seen[i])
