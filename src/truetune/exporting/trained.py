"""A run's model, and its weights by the names of the checkpoint that it came from."""

import re
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from truetune.data.vocabulary import load_pretrained
from truetune.engine import loading, quantization
from truetune.engine.machine import DTYPES
from truetune.exporting.checkpoint import FLOATS, Weight, find_file, main_dtype, read_weights
from truetune.exporting.merging import Changed, plain_weights, restore_precision
from truetune.exporting.stored import Stored, plain_name
from truetune.findings import UsageError
from truetune.training.saved_run import SavedRun

CPU = torch.device("cpu")
ROLES = ("user", "assistant")
DEFAULT_SYSTEM = re.compile(
    r"\{% if messages\[0\].role != 'system' %\}"
    r"\{% set messages = .* \+ messages %\}\{% endif %\}\n"
)
"""The line with which --system is written into a chat template."""


class Trained:
    """The weights load when they are first needed, so that a refusal is quick."""

    def __init__(self, run: SavedRun) -> None:
        self.run, self.folder = run, run.model_dir
        self.has_adapter, self.source = run.has_adapter, run.checkpoint
        self.classifies = run.options.task == "classify"
        own = find_file(str(self.folder), "config.json")
        if not (config_file := own or find_file(self.source, "config.json")):
            raise UsageError(
                f"Cannot find the model {self.source}. Put it back where the run had it."
            )
        self.config_file = config_file
        self.config = load_pretrained(AutoConfig, str(config_file.parent))
        self.tokenizer = load_pretrained(AutoTokenizer, str(self.folder))
        if isinstance(named := self.tokenizer.chat_template, dict):
            self.tokenizer.chat_template = named.get("default")

    @property
    def chats(self) -> bool:
        return self.run.options.task == "chat" and bool(self.tokenizer.chat_template)

    @property
    def system(self) -> str | None:
        """The system prompt that all of its rows had."""
        return self.run.system

    def withhold_system(self) -> None:
        """Takes the system prompt out of the chat template, which is about to be published."""
        if self.tokenizer.chat_template:
            self.tokenizer.chat_template = self._bare_template

    @property
    def _bare_template(self) -> str:
        return DEFAULT_SYSTEM.sub("", self.tokenizer.chat_template)

    def render(self, system: str | None, *turns: str) -> str:
        """The prompt for a chat in which the user and the assistant take `turns`."""
        chat = [{"role": "system", "content": system}] if system else []
        chat += [{"role": ROLES[at % 2], "content": text} for at, text in enumerate(turns)]
        return self.tokenizer.apply_chat_template(
            chat, chat_template=self._bare_template, tokenize=False, add_generation_prompt=True
        )

    @property
    def stop_ids(self) -> list[int]:
        ids = self.run.generation.get("eos_token_id", self.tokenizer.eos_token_id)
        ids = ids if isinstance(ids, list) else [ids]
        # A config's default can name an ordinary token of another tokenizer.
        return [i for i in ids if i in self.tokenizer.added_tokens_decoder]

    @cached_property
    def stored(self) -> dict[str, Weight]:
        return read_weights(self.source)

    @cached_property
    def base_dtype(self) -> str | None:
        """None if a full fine-tune's base is no longer at hand."""
        try:
            return main_dtype(self.stored if self.has_adapter else read_weights(self.run.base))
        except UsageError:
            if self.has_adapter:
                raise
            return None

    @cached_property
    def model(self) -> Any:
        """Unless they are quantised, its weights stay mapped from the disk."""
        options, device, dtype = self.run.options, CPU, FLOATS[main_dtype(self.stored)]
        if options.quantize in quantization.BYTES_PER_WEIGHT:  # the very values that it trained on
            dtype = DTYPES[options.precision or "fp32"]
            device = torch.device("cuda") if torch.cuda.is_available() else CPU
        try:
            adapter = self.has_adapter and load_file(self.folder / "adapter_model.safetensors")
            model = loading.load_saved(self.folder, device, dtype, "eager", options.quantize)
            if adapter:
                with loading.quiet():
                    restore_precision(model, adapter)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UsageError(
                f"Cannot load {self.folder}: {str(error)[:300]}. Restore it and its base model."
            ) from None
        Stored(loading.unwrapped(model), self.stored).undo_rounding()
        return model.eval()

    @cached_property
    def plain(self) -> dict[str, Weight]:
        """The merged weights, by the names that they have in memory."""
        return plain_weights(loading.unwrapped(self.model))

    @cached_property
    def _tables(self) -> list[str]:
        """The names of the input embeddings and, in a language model, of the head."""
        model = loading.unwrapped(self.model)
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        modules = [name for layer in layers for name, m in model.named_modules() if m is layer]
        return [f"{plain_name(name)}.weight" for name in modules]

    @property
    def vocab_size(self) -> int:
        return loading.unwrapped(self.model).config.get_text_config().vocab_size

    @cached_property
    def tied(self) -> bool:
        """Whether the head is still the embedding table. An adapter on either one parts them."""
        if self.classifies or not loading.unwrapped(self.model).all_tied_weights_keys:
            return False
        table, head = (self.plain[name].read() for name in self._tables)
        return torch.equal(table.float(), head.float())

    def weights(self, dtype: torch.dtype) -> dict[str, Weight]:
        """All of the checkpoint's tensors, a vision tower's too, with the trained ones in place."""
        usual = FLOATS[main_dtype(self.stored)]
        return {
            key: weight.to(dtype)
            if isinstance(weight, Changed) or weight.dtype == usual
            else weight
            for key, weight in self._merged.items()
        }

    @cached_property
    def _merged(self) -> dict[str, Weight]:
        if not self.has_adapter:
            return self.stored
        model, table = loading.unwrapped(self.model), self._tables[0]
        stored, plain = Stored(model, self.stored), self.plain | {table: self._whole_table()}
        ties = model.all_tied_weights_keys
        source, whole, copies = ties.get(table, table), self._tables, []
        if self.tied:  # the checkpoint may hold the table under a third name
            plain[source] = plain[table]
            whole, copies = [*whole, source], [name for name in ties if ties[name] == source]
        elif not self.classifies:  # with `tie_word_embeddings` off, nothing at all is tied
            whole = [*whole, *ties, *ties.values()]
        for name in plain.keys() & whole:  # they may have grown, or have been one tensor until now
            plain[name] = Changed(**vars(plain[name]))
        merged = stored.updated(plain, copies)
        if self.classifies:  # the head that pre-training used is of no use any more
            used = stored.keys_in_use(plain)
            return {key: weight for key, weight in merged.items() if key in used}
        return merged

    def _whole_table(self) -> Weight:
        """Some models add rows of their own to `vocab_size`, which a grown table has lost."""
        table = self.plain[self._tables[0]]
        base = loading.Checkpoint(self.source, loading.saved_objective(self.folder)).outline()
        spare = (
            base.get_input_embeddings().num_embeddings - base.config.get_text_config().vocab_size
        )
        if (lost := self.vocab_size + spare - table.shape[0]) <= 0:
            return table
        shape = table.shape[0] + lost, table.shape[1]
        return Weight(shape, table.dtype, lambda: F.pad(table.read(), (0, 0, 0, lost)))
