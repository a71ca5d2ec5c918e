"""The layout for TPUs, through JAX. Importing this module does not import JAX."""

from importlib.util import find_spec

from truetune.engine.layout import Layout
from truetune.engine.subject import Needs
from truetune.findings import UsageError
from truetune.options import Options, flag
from truetune.progress import Choice

SUPPORTED = {
    "precision": (None, "bf16", "fp32"),
    "fp32_modules": (None,),
    "quantize": ("auto", "none"),
    "optimizer": ("auto", "adamw"),
}


def choose(options: Options, quantised_as: str | None) -> list[Choice]:
    """Settles the options of the machine. `quantised_as` is the checkpoint's own form."""
    for name, values in SUPPORTED.items():
        if (value := getattr(options, name)) not in values:
            raise UsageError(f"A TPU cannot train with {flag(name)} {value}. Leave it out.")
    if quantised_as:
        raise UsageError(
            f"The model is quantised, as {quantised_as}, which a TPU cannot run. Name the "
            "unquantised model, or pass --device cuda."
        )
    if not all(map(find_spec, ("jax", "torchax", "optax"))):
        raise UsageError("--device tpu needs JAX: pip install 'truetune[tpu]'")
    from truetune.engine.tpu import mesh

    return mesh.choices(options)


def load(name: str, needs: Needs, options: Options) -> Layout:
    """`options` have been through `choose`."""
    from truetune.engine.tpu.layout import JaxMesh

    return JaxMesh(name, needs, options)
