"""One tool's process: `python -m benchmarks.worker TOOL JOB.pickle`.

Standard output has one JSON result for each workload. All else goes to standard error.
"""

import functools
import gc
import inspect
import json
import os
import pickle
import platform
import resource
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import Job, Timing, Workload

Trainer = Callable[[Workload], Timing]
LIBRARIES = ("truetune", "unsloth", "trl", "torch", "transformers", "peft")


def main(tool: str, job: Job) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    train = trainer(tool, job)
    for workload in job.workloads:
        try:
            result = measure(train, workload, job.device)
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps({"workload": workload.name, **result}), file=results, flush=True)


def trainer(tool: str, job: Job) -> Trainer:
    if tool == "truetune":
        from benchmarks import own

        return functools.partial(own.train, job)
    if tool.startswith("unsloth"):
        open_unsloths_fast_attention()
        import_module("unsloth")
    from benchmarks.peers import Peer

    return Peer(tool, job).train


def open_unsloths_fast_attention() -> None:
    """Unsloth is several times slower unless `varlen_attn` has an `enable_gqa` parameter.

    torch 2.11 lacks the parameter but takes grouped heads anyway, so it is accepted and dropped.
    """
    from torch.nn.attention import varlen

    stock = varlen.varlen_attn
    signature = inspect.signature(stock)
    if "enable_gqa" in signature.parameters:
        return

    def with_gqa(*args: Any, enable_gqa: bool = False, **kwargs: Any) -> Any:
        return stock(*args, **kwargs)

    added = inspect.signature(with_gqa).parameters["enable_gqa"]
    with_gqa.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    varlen.varlen_attn = with_gqa


def measure(train: Trainer, workload: Workload, device: str) -> dict[str, Any]:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    timing = train(workload)
    if len(timing.step_seconds) != len(workload.steps):
        raise RuntimeError(f"{len(timing.step_seconds)} steps ran, of {len(workload.steps)}")
    timed = slice(workload.warmup, None)
    return {
        "tokens_per_second": sum(workload.step_tokens[timed]) / sum(timing.step_seconds[timed]),
        **peak_memory(device),
        **asdict(timing),
        "hardware": hardware(device),
        "versions": {name: version(name) for name in LIBRARIES if name in sys.modules},
    }


def peak_memory(device: str) -> dict[str, float]:
    """On a CPU, the peak of the whole process so far."""
    if device == "cuda":
        return {
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "peak_reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
    units_per_gib = 2**30 if sys.platform == "darwin" else 2**20
    return {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gib}


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"


if __name__ == "__main__":
    main(sys.argv[1], pickle.loads(Path(sys.argv[2]).read_bytes()))
