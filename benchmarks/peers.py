"""TRL and Unsloth, at their defaults or at their best. Both train through TRL's SFTTrainer.

Unsloth patches transformers and TRL, so it must be imported before this module.
"""

import gc
import time
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.job import RANK, Job, Timing, Workload

LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = {"r": RANK, "lora_alpha": RANK, "target_modules": LINEAR_LAYERS}
MAX_LENGTH = 16384  # no row is cut
GPU_MICRO_BATCH_TOKENS = 24_000  # what 80 GB holds of a 3B model without checkpointing
SEARCH_ROWS = 8
# transformers 5.23 renamed the setting.
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(SFTConfig, "activation_checkpointing")
    else "gradient_checkpointing"
)


class Clock(TrainerCallback):
    """Waits for the device only where the timed steps begin and end."""

    def __init__(self, warmup: int) -> None:
        self.warmup = warmup
        self.marks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.perf_counter())

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if args.device.type == "cuda" and state.global_step in (self.warmup, state.max_steps):
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


class Peer:
    """Loads the model once, and starts each workload from the same weights."""

    def __init__(self, tool: str, job: Job) -> None:
        self.job = job
        self.best = tool.endswith("-best")
        self.settings: dict[str, Any] = {CHECKPOINTING: not self.best}
        if self.best and job.device == "cpu":
            self.settings["pad_to_multiple_of"] = None  # padding to 128 helps only on a GPU
        began = time.perf_counter()
        self.model, self.tokenizer = self._unsloth() if tool.startswith("unsloth") else self._trl()
        self.load_seconds = time.perf_counter() - began
        self.first_weights = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in self.model.named_parameters()
            if weight.requires_grad
        }

    def train(self, workload: Workload) -> Timing:
        size = self.job.micro_batch or self._best_micro_batch(workload)
        size = min(size, workload.batch_size)
        while size > 1:
            try:
                return self._train(workload, size)
            except torch.OutOfMemoryError:
                size //= 2
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return self._train(workload, 1)

    def _trl(self) -> tuple[Any, Any]:
        dtype = torch.bfloat16 if self.job.device == "cuda" else torch.float32
        model = AutoModelForCausalLM.from_pretrained(self.job.model, dtype=dtype)
        model.to(self.job.device)
        if self.job.method == "lora":
            model = get_peft_model(model, LoraConfig(**LORA))
        return model, AutoTokenizer.from_pretrained(self.job.model)

    def _unsloth(self) -> tuple[Any, Any]:
        from unsloth import FastLanguageModel

        checkpointing = False if self.best else "unsloth"
        model, tokenizer = FastLanguageModel.from_pretrained(
            self.job.model,
            max_seq_length=MAX_LENGTH,
            dtype=torch.bfloat16,
            load_in_4bit=False,
            full_finetuning=self.job.method == "full",
            use_gradient_checkpointing=checkpointing,
        )
        if self.job.method == "lora":
            model = FastLanguageModel.get_peft_model(
                model, use_gradient_checkpointing=checkpointing, **LORA
            )
        return model, tokenizer

    def _best_micro_batch(self, workload: Workload) -> int:
        """On a GPU, as large as fits. On a CPU, doubled for as long as that is faster."""
        size = workload.batch_size
        if self.job.device == "cuda":
            row_tokens = workload.step_tokens[0] / size
            while size * row_tokens > GPU_MICRO_BATCH_TOKENS:
                size //= 2
            return size

        def seconds(rows: list[int], size: int) -> float:
            return self._train(Workload("search", workload.rows, [rows], 0), size).step_seconds[0]

        sample = workload.steps[0][:SEARCH_ROWS]
        seconds(sample[:1], 1)  # the first call is slow whatever its size
        size, fastest = 1, seconds(sample, 1)
        while 2 * size <= len(sample) and (doubled := seconds(sample, 2 * size)) < fastest:
            size, fastest = 2 * size, doubled
        return size

    def _train(self, workload: Workload, micro_batch: int) -> Timing:
        self.model.zero_grad()
        self.model.load_state_dict(self.first_weights, strict=False)
        began = time.perf_counter()
        config = SFTConfig(
            "trainer",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.batch_size // micro_batch,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            max_length=MAX_LENGTH,
            learning_rate=1e-4 if self.job.method == "lora" else 1e-5,
            optim="adamw_torch_fused",
            bf16=self.job.device == "cuda",
            use_cpu=self.job.device == "cpu",
            logging_first_step=True,
            logging_steps=1000,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **self.settings,
        )
        rows = [workload.rows[row] for step in workload.steps for row in step]
        clock = Clock(workload.warmup)
        trainer = SFTTrainer(
            model=self.model,
            args=config,
            processing_class=self.tokenizer,
            train_dataset=Dataset.from_list(rows),
            callbacks=[clock],
        )
        trainer.train()
        return Timing(
            step_seconds=[end - start for start, end in pairwise(clock.marks)],
            call_seconds=self.load_seconds + time.perf_counter() - began,
            first_loss=next(log["loss"] for log in trainer.state.log_history if "loss" in log),
            settings={
                "micro_batch": str(trainer.args.per_device_train_batch_size),
                "checkpointing": str(getattr(trainer.args, CHECKPOINTING)),
                "padding_free": str(trainer.padding_free),
            },
        )
