"""A model's tokenizer and limits, and text to token ids."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from itertools import chain, pairwise
from operator import iadd
from pathlib import Path
from typing import Any

from truetune.data.words import Words
from truetune.findings import UsageError

BREAK = "\ud800"
"""Put inside a special token's spelling, it keeps that as text. No valid text holds one."""
_CONTROL = re.compile("[|\uff5c]|_of_")
"""Tells <|user|> and <end_of_turn>, which no answer holds, from <think>, which one may."""
_ROBERTA_KIN = re.compile(
    "roberta|^(camembert|data2vec-text|esm|ibert|longformer|luke|mpnet|xmod)$"
)
"""Model types that count positions from just after the pad token's id."""
NO_CONTEXT_LIMIT = 2**20
"""For a model whose config states none, such as a recurrent one."""


def load_pretrained(kind: Any, model: str, trust_remote_code: bool = False) -> Any:
    """A tokenizer or a config."""
    if not Path(model).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise UsageError(f"There is no model folder {model!r}. A Hub model is OWNER/NAME.")
    try:
        return kind.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:  # the Hub's client and each model's classes raise many kinds
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise UsageError(
                f"{model} brings code of its own. If you trust it, add --trust-remote-code."
            ) from None
        if any(Path(model, name).exists() for name in ("adapter_config.json", "config.yaml")):
            raise UsageError(
                f"{model} is a run or an adapter. Give its base as MODEL, with --adapter {model}; "
                "or, after a full fine-tune, the run's model folder."
            ) from None
        raise UsageError(
            f"Cannot load the model {model!r}. Give a folder that holds config.json and a "
            f"tokenizer, or a Hub name (after `hf auth login`, if it is gated). Cause: {reason}"
        ) from None


class Vocabulary:
    def __init__(self, tokenizer: Any, rows: int, context: int, stops: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        tokenizer.backend_tokenizer.no_truncation()  # a tokenizer.json can have either switched on
        tokenizer.backend_tokenizer.no_padding()
        self.rows = rows
        """In the model's embedding table."""
        self.context = context
        self.new_ids: list[int] = []
        self._cuts = _any_of([])
        ids = [i for i in (tokenizer.eos_token_id, *stops) if i is not None and i < len(tokenizer)]
        self.stops: list[str] = tokenizer.convert_ids_to_tokens(list(dict.fromkeys(ids)))
        self._index()

    @classmethod
    def of(
        cls, model: str, saved: str | None = None, *, trust_remote_code: bool = False
    ) -> "Vocabulary":
        """`saved` is a folder whose tokenizer takes the place of the model's."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        config = load_pretrained(AutoConfig, model, trust_remote_code).get_text_config()
        tokenizer = load_pretrained(AutoTokenizer, saved or model, trust_remote_code)
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) < 32:
            raise UsageError(f"{model} has no usable tokenizer. Add its tokenizer.json.")
        configs = [config]
        with suppress(OSError, ValueError):
            configs.append(GenerationConfig.from_pretrained(model))
        ends = (getattr(each, "eos_token_id", None) for each in configs)
        stops: list[Any] = [i for end in ends for i in (end if isinstance(end, list) else [end])]
        rows = getattr(config, "vocab_size", None) or len(tokenizer)
        # A config's default can name an ordinary token of another tokenizer.
        return cls(
            tokenizer,
            rows,
            _context(config),
            [i for i in stops if i in tokenizer.added_tokens_decoder],
        )

    def _index(self) -> None:
        added = {i: t for i, t in self.tokenizer.added_tokens_decoder.items() if t.content.strip()}
        self.added_ids = set(added)
        self._words = Words(self.tokenizer.backend_tokenizer)
        self.markers = _any_of(token.content for token in added.values())
        """Finds the tokens that were added to the learned vocabulary."""
        control = (t for t in added.values() if t.special or _CONTROL.search(t.content))
        special = [token.content for token in control if len(token.content) > 1]
        self.specials = _any_of(special)
        self._initials = {token[0] for token in special}

    def add(self, markers: Iterable[str]) -> None:
        """Makes each marker one token, in place of the pieces that it would be."""
        from tokenizers import AddedToken

        known = self.tokenizer.get_vocab()
        new = [marker for marker in dict.fromkeys(markers) if not self.markers.fullmatch(marker)]
        # Only control tokens are special: decoding drops those, and <think> must survive it.
        tokens = [AddedToken(m, special=bool(_CONTROL.search(m)), normalized=False) for m in new]
        self.tokenizer.add_tokens(tokens)
        self.new_ids += [self.id(marker) for marker in new if marker not in known]
        self._index()

    def id(self, token: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(token)

    @cached_property
    def start(self) -> list[int]:
        """The start token, if the tokenizer puts one in front of plain text."""
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def as_text(self, text: str) -> str:
        """The text, with a `BREAK` in whatever would be read as a special token."""
        for initial in self._initials:
            if initial in text:
                return self.specials.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)
        return text

    def shared_start(self, a: str, b: str) -> int:
        """The length of the common prefix, short of a marker that it would cut in two."""
        pairs = enumerate(zip(a, b, strict=False))
        length = next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))
        spans = (found.span() for text in (a, b) for found in self.markers.finditer(text))
        return min([length, *(start for start, end in spans if start < length < end)])

    def cut_at(self, markers: Iterable[str]) -> None:
        """Names tokens in front of which a text may be cut, and its pieces tokenised apart.

        A tokenizer splits at added tokens before all else, so the ids are the same. A system
        prompt, or a chat's history, is then tokenised once and not for each answer.
        """
        added = self.tokenizer.added_tokens_decoder
        tokens = (added[self.id(marker)] for marker in set(markers))
        exact = (t.content for t in tokens if not (t.normalized or t.lstrip or t.single_word))
        whole = [m for m in exact if sum(m in other.content for other in added.values()) == 1]
        self._cuts = _any_of(whole)

    def encode(self, texts: Sequence[str], *, continuing: bool = False) -> list[list[int]]:
        """With no token added. A `continuing` text gets no leading space from SentencePiece."""
        heads = [text.partition(BREAK)[0] for text in texts]
        encoded = self._continuing(heads) if continuing else self._opening(heads)
        for at, text in enumerate(texts):
            if BREAK in text:
                for ids in self._continuing(text.split(BREAK)[1:]):
                    encoded[at] += ids
        return encoded

    def _opening(self, texts: list[str]) -> list[list[int]]:
        cut = []
        for text in texts:
            edges = [0, *(found.start() for found in self._cuts.finditer(text, 1)), len(text)]
            cut.append([text[start:end] for start, end in pairwise(edges)])
        distinct = list(dict.fromkeys(chain.from_iterable(cut)))
        ids = dict(zip(distinct, self._encode(distinct), strict=True))
        return [reduce(iadd, map(ids.__getitem__, pieces), []) for pieces in cut]

    def _continuing(self, texts: list[str]) -> list[list[int]]:
        lead = self._lead
        if not lead:
            return self._encode(texts)
        led = self._encode(["\n" + text for text in texts])
        return [
            ids[len(lead) :] if ids[: len(lead)] == lead else self._encode([text])[0]
            for text, ids in zip(texts, led, strict=True)
        ]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._words.encode(texts)

    @cached_property
    def _lead(self) -> list[int]:
        """The ids of a line break, which takes the leading space if the tokenizer adds one."""
        alone, line, after = self._encode(["a", "\n", "\na"])
        return line if line + alone != after else []


def is_encoder(config: Any) -> bool:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return type(config) in MODEL_FOR_MASKED_LM_MAPPING


def _context(config: Any) -> int:
    positions: int = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0:
        return NO_CONTEXT_LIMIT
    if _ROBERTA_KIN.search(config.model_type):
        return positions - int(config.pad_token_id or 0) - 1
    return positions


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
