"""What an export is asked for. A wrong call is refused here, before anything is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from truetune.exporting.destination import Destination
from truetune.findings import UsageError
from truetune.kinds import PATH

DTYPES = {"merged": ("bf16", "f16", "f32"), "gguf": ("f16", "bf16", "f32", "q8_0", "q4_k_m")}
SPELLINGS = {"fp16": "f16", "float16": "f16", "bfloat16": "bf16", "fp32": "f32", "float32": "f32"}


@dataclass(frozen=True)
class Request:
    destination: Destination
    format: str
    dtype: str | None
    """None: the smallest float that keeps what was learned."""
    repository: str | None
    public: bool

    @classmethod
    def of(
        cls,
        out: str | os.PathLike[str],
        format: str | None,
        dtype: str | None,
        repository: str | None,
        public: bool,
    ) -> Self:
        if out == "":
            raise UsageError("--out is empty. Give a new folder, or a file that ends in .gguf.")
        destination = Destination(Path(PATH.take("--out", out)))
        format = str(format or ("gguf" if destination.is_file else "merged")).lower()
        if format not in DTYPES:
            raise UsageError(f"--format takes merged or gguf, not {format!r}.")
        if format == "merged" and destination.is_file:
            raise UsageError("--format merged writes a folder. Mend --out, or give --format gguf.")
        name = str(dtype or "auto").lower()
        name = SPELLINGS.get(name, name)
        if name not in ("auto", *DTYPES[format]):
            offered = ", ".join(DTYPES[format])
            raise UsageError(f"With --format {format}, --dtype takes {offered}, not {dtype!r}.")
        if public and repository is None:
            raise UsageError("--public has no effect without --push-to-hub OWNER/NAME.")
        destination.refuse_if_taken()
        return cls(destination, format, None if name == "auto" else name, repository, public)
