"""The paths that a job may take, best first. The proofs decide which it does take."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from truetune.engine import cpu_attention, flash
from truetune.engine.fast import Accelerators, FastPath
from truetune.engine.folding import Folding
from truetune.engine.machine import Machine
from truetune.engine.paths import Workload
from truetune.engine.shortcuts import shortcut
from truetune.engine.survey import Survey

# Compiling and capturing take seconds, though fewer once the compiler's cache is warm.
FEWEST_STEPS_TO_TUNE = 16
FEWEST_WEIGHTS_TO_COMPILE = 50_000_000


def quick_to_start(folding: Folding, found: Survey, machine: Machine) -> Iterator[Accelerators]:
    """What costs no set-up time; then nothing but the tree."""
    has_flash = (
        found.attention_is_plain
        and len(found.head_dims) == 1
        and flash.supports(machine.device, machine.dtype, max(found.head_dims))
    )
    onednn = found.attention_is_plain and cpu_attention.supports(machine.device)
    best = Accelerators(has_flash, onednn, folding if folding.stand_ins else None)
    one_less = replace(best, folding=None), replace(best, flash=False, onednn=False)
    yield from dict.fromkeys([best, *one_less, Accelerators()])


def tuned(path: FastPath, workload: Workload) -> Iterator[Accelerators]:
    """What a run that is long enough adds to a proved path. All of it needs flash attention."""
    if path.using.flash and workload.step_count >= FEWEST_STEPS_TO_TUNE:
        # 8-bit layers look for outliers on the host, which the compiler cannot follow.
        traceable = not getattr(path.model, "is_loaded_in_8bit", False)
        if (
            traceable
            and find_spec("triton")
            and path.model.num_parameters() >= FEWEST_WEIGHTS_TO_COMPILE
        ):
            compiled = replace(path.using, compiled=True, graphed=True)
            if suited := shortcut(workload, path.found, path.machine):
                yield replace(compiled, shortcut=suited)
            yield compiled
        yield replace(path.using, graphed=True)
