"""A tokenizer, as llama.cpp describes it."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from truetune.exporting.gguf_family import Unsupported

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_MARKS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    ("bytes",): "gpt-2",
    ("digits", "bytes"): "smollm",
    (rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",): "llama-bpe",
    (rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",): "qwen2",
    (rf"{_CASED_WORDS}|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",): "tekken",
}
"""llama.cpp knows the ways to split text into words only by name."""
SPACE = "\u2581"
BYTE = re.compile("<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, tokenizer: Any, prompt: str | None) -> None:
        """`prompt` is a rendered chat, or None for a model of plain text."""
        self._tokenizer = tokenizer
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        model = backend["model"]
        if model["type"] != "BPE":
            raise Unsupported(f"a {model['type']} tokenizer")
        self._merges = model["merges"]
        self._splitter = None
        if not model["byte_fallback"]:
            self._splitter = SPLITTERS.get(_steps(backend["pre_tokenizer"]))
            if self._splitter is None:
                raise Unsupported("this tokenizer's way of splitting words")
        start = tokenizer.bos_token
        self.adds_start = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id and (
            prompt is None or prompt.startswith(start)
        )
        # llama.cpp puts a space in front of every stretch of text or of none, so what counts is
        # the usual stretch: in a chat, it follows a special token.
        usual = "a" if prompt is None else f"{tokenizer.eos_token}a"
        self._adds_space = SPACE in "".join(tokenizer.tokenize(usual))
        first = tokenizer.tokenize(prompt)[0] if prompt and not prompt.startswith(" ") else ""
        self.lead = " " if first.startswith(SPACE) and not self._adds_space else ""
        """The space that the tokenizer puts in front of a chat, and llama.cpp would not."""

    def describe(self, writer: gguf.GGUFWriter, size: int, stop_ids: list[int]) -> None:
        tokenizer = self._tokenizer
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [known.get(number, f"[PAD{number}]") for number in range(size)]
        types = [
            TokenType.NORMAL if number in known else TokenType.UNUSED for number in range(size)
        ]
        for number, added in tokenizer.added_tokens_decoder.items():
            if number < size:
                hidden = added.special or number in stop_ids
                types[number] = TokenType.CONTROL if hidden else TokenType.USER_DEFINED
        if self._splitter:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            # llama.cpp insists on a merge, and byte-level text never holds this character.
            writer.add_token_merges([" ".join(pair) for pair in self._merges or [(SPACE, SPACE)]])
        else:
            self._describe_pieces(writer, tokens, types)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_add_bos_token(self.adds_start)
        writer.add_add_eos_token(False)
        writer.add_chat_template("{{ ' ' }}" * len(self.lead) + (tokenizer.chat_template or ""))

        # A template can spell `eos_token`, so that stays the tokenizer's. The other two also stop.
        ends = dict.fromkeys(i for i in (tokenizer.eos_token_id, *stop_ids) if i is not None)
        roles = dict(zip(("eos", "eot", "eom"), ends, strict=False))
        roles |= {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "unk", "pad")}
        for role, number in roles.items():
            if number is not None and number < size:
                getattr(writer, f"add_{role}_token_id")(number)

    def _describe_pieces(
        self, writer: gguf.GGUFWriter, tokens: list[str], types: list[TokenType]
    ) -> None:
        """SentencePiece joins the pair with the best score, so the merges' order gives scores."""
        ranks: dict[str, int] = {}
        for left, right in self._merges:
            ranks.setdefault(left + right, len(ranks))
        for number, token in enumerate(tokens):
            if BYTE.fullmatch(token):
                types[number] = TokenType.BYTE
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(token, len(ranks))) for token in tokens])
        writer.add_add_space_prefix(self._adds_space)


def _steps(splitter: dict[str, Any] | None) -> tuple[str, ...]:
    match splitter:
        case {"type": "Sequence", "pretokenizers": parts}:
            return tuple(step for part in parts for step in _steps(part))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ("bytes",) if splits else ()
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return (pattern,)
    return ("unknown",)
