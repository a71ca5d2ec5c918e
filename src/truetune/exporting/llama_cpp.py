"""llama.cpp's own programs, where they are installed."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

from truetune.exporting.destination import Destination
from truetune.findings import Finding, UsageError
from truetune.training.journal import Journal

QUANTIZER, TOKENIZER = "llama-quantize", "llama-tokenize"


def require_quantizer() -> None:
    if not shutil.which(QUANTIZER):
        raise UsageError(
            f"--dtype q4_k_m needs {QUANTIZER} on PATH. Install llama.cpp, or give --dtype q8_0."
        )


def quantize(source: Path, target: Path) -> None:
    done = _run(QUANTIZER, str(source.resolve()), str(target.resolve()), "Q4_K_M")
    if done.returncode:
        reason = _last_line(done.stderr)
        raise UsageError(f"{QUANTIZER} failed: {reason}. Update it, or give --dtype q8_0.")


def check_tokens(file: Path, text: str, ids: list[int], journal: Journal) -> None:
    if not shutil.which(TOKENIZER):
        return None
    done = _run(TOKENIZER, "-m", str(file), "--ids", "--stdin", "--no-escape", text=text)
    theirs = [] if done.returncode else json.loads(_last_line(done.stdout))
    # The server drops a template's start token where it adds its own; this program does not.
    if theirs in (ids, ids[:1] + ids):
        return journal.proved("llama.cpp splits a sample text into the same tokens")
    at = next((at for at, (a, b) in enumerate(zip(ids, theirs, strict=False)) if a != b), 0)
    evidence = {"trained": ids[at : at + 5], "llama.cpp": theirs[at : at + 5]}
    finding = Finding(
        code="tokens-differ",
        severity="warning",
        message="The llama.cpp on PATH does not give the trained token ids for a sample text.",
        evidence={"error": _last_line(done.stderr)} if done.returncode else evidence,
        fix="Update llama.cpp, or serve a --format merged export, which has the tokenizer itself.",
        confirmed=True,
    )
    return journal.record([finding])


def converter_commands(run: Path, destination: Destination, dtype: str | None) -> list[str]:
    """What writes the file for a model that truetune does not."""
    file = (destination.folder / destination.gguf).absolute()
    merged = destination.out.absolute().with_suffix(".merged")
    first = file.with_suffix(".f16.gguf") if dtype == "q4_k_m" else file
    kind = dtype if dtype and dtype != "q4_k_m" else "f16"
    commands = [
        ["truetune", "export", run.absolute(), "--format", "merged", "--out", merged],
        ["mkdir", "-p", file.parent],
        ["python", "convert_hf_to_gguf.py", merged, "--outfile", first, "--outtype", kind],
        *([[QUANTIZER, first, file, "Q4_K_M"]] if first != file else []),
    ]
    return [shlex.join(map(str, command)) for command in commands]


def _run(*command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False
    )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
