"""What a command prints on standard output when it is done."""

import json
import shlex
import sys
from collections.abc import Iterable

from rich.text import Text

from truetune.display import report, wording
from truetune.display.rows import highlighted
from truetune.display.screen import Screen, text
from truetune.progress import Report, Run, ShownRow


def trained(screen: Screen, run: Run) -> None:
    taken = (f.evidence["step"] for f in run.findings if f.code == "best-step-saved")
    saved = next(taken, max(run.eval_losses, default=0))
    lines = {
        "Evaluation loss": wording.evaluation(
            {step: loss for step, loss in run.eval_losses.items() if step <= saved}
        ),
        "Findings": wording.tally(run.findings) if run.findings else None,
        "Model": run.model_dir,
        "Lowest evaluation loss": run.best_dir if run.best_dir.exists() else None,
        "Report": run.folder / report.FILE_NAME,
    }
    screen.say(
        *(Text.assemble((f"{name}: ", "bold"), text(said)) for name, said in lines.items() if said),
        Text("Try it:", "bold"),
        text("  " + command_to_try(run)),
    )


def command_to_try(run: Run) -> str:
    """A shell command that gets an answer from the saved model, with the stock libraries."""
    folder = json.dumps(str(run.model_dir), ensure_ascii=False)
    imports, model = "from transformers import pipeline", folder
    if (run.model_dir / "adapter_config.json").exists():  # peft makes room for added tokens
        imports += "; from peft import AutoPeftModelForCausalLM as M"
        model = f"M.from_pretrained({folder}), tokenizer={folder}"
    prompt, answer = '"Hello"', '[0]["generated_text"]'
    is_chat = any(made.name == "task" and made.value == "chat" for made in run.choices)
    if is_chat and (run.model_dir / "chat_template.jinja").exists():
        prompt, answer = f'[{{"role": "user", "content": {prompt}}}]', answer + '[-1]["content"]'
    settings = "do_sample=False"
    generation = run.model_dir / "generation_config.json"
    if generation.exists() and (stops := json.loads(generation.read_bytes()).get("eos_token_id")):
        settings += f", eos_token_id={stops}"  # with an adapter, it would use the base model's
    program = f'print(pipeline("text-generation", {model})({prompt}, {settings}){answer})'
    return shlex.join([sys.executable, "-c", f"{imports}; {program}"])


def checked(screen: Screen, result: Report) -> None:
    verdict = ("Ready to train", "bold green") if result.ok else ("Not ready to train", "bold red")
    proofs = wording.counted(len(result.proofs), "proof")
    screen.say(Text.assemble(verdict, f": {proofs} passed, {wording.tally(result.findings)}."))


def shown(screen: Screen, rows: Iterable[ShownRow]) -> bool:
    """Whether there was a row to show."""
    row = None
    for row in rows:
        screen.say(*highlighted(screen, row), Text())
    return row is not None
