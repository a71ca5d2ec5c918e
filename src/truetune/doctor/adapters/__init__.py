"""One adapter for each framework. Only an adapter imports its framework.

An adapter is a module named in `ADAPTERS`, with two functions:

    install(watch)
        Hook the framework, so that an unchanged script is watched. Called once the script has
        imported it, and so has set its environment.
    attach(watch, objects, tokenizer)
        Watch these objects. Returns None if they are another framework's, and otherwise what
        `truetune.watch` returns: `watch`, or a wrapper.

Both undo their hooks through `watch.patch` and `watch.on_close`.
"""

import sys
from importlib import import_module
from typing import Any

from truetune.doctor.session import Watch
from truetune.findings import UsageError

ADAPTERS = {
    "keras": "truetune.doctor.adapters.keras",
    "jax": "truetune.doctor.adapters.jax",
    "transformers.trainer": "truetune.doctor.adapters.trainer",
    "torch": "truetune.doctor.adapters.pytorch",
}
"""By the module whose import calls for each. `attach` asks them in this order."""


def attach(watch: Watch, *objects: Any, tokenizer: Any = None, **unknown: Any) -> Any:
    if unknown:
        raise UsageError(f"watch has no option {min(unknown)}. It takes out, stop and tokenizer.")
    for framework, adapter in ADAPTERS.items():
        if framework in sys.modules:
            attached = import_module(adapter).attach(watch, objects, tokenizer)
            if attached is not None:
                return attached
    given = ", ".join(type(each).__name__ for each in objects) or "nothing"
    raise UsageError(
        f"Cannot watch {given}. Give a Trainer, a PyTorch model and its optimiser, a Keras model "
        "or a jitted JAX step, or run the script with `truetune watch`."
    )
