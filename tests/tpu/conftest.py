"""Eight virtual devices, which JAX must hear of before any test has used it."""

import os
from importlib.util import find_spec

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
if HAS_JAX := all(map(find_spec, ("jax", "torchax", "optax"))):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="module", autouse=True)
def quick_compiler():
    """Tiny programs take far longer to optimise than to run."""
    if not HAS_JAX:
        pytest.skip("the tpu extra is not installed")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
