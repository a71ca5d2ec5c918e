import shlex
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from truetune import Finding, Report, Run
from truetune.display import results
from truetune.display.screen import Screen


def test_the_result_of_training(tmp_path, capsys):
    run = Run(folder=tmp_path, eval_losses={0: 2.5, 40: 0.25})
    results.trained(Screen(), run)
    assert capsys.readouterr().out.splitlines() == [
        "Evaluation loss: 2.5000 before training, 0.2500 after 40 steps",
        f"Model: {tmp_path / 'model'}",
        f"Report: {tmp_path / 'report.html'}",
        "Try it:",
        "  " + results.command_to_try(run),
    ]


@pytest.mark.parametrize(
    ("severity", "expected"),
    [
        ("warning", "Ready to train: 1 proof passed, 1 warning.\n"),
        ("error", "Not ready to train: 1 proof passed, 1 error.\n"),
    ],
)
def test_the_result_of_a_check(capsys, severity, expected):
    finding = Finding(code="c", severity=severity, message="m", fix="f")
    results.checked(Screen(), Report(findings=[finding], proofs=["p"]))
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "text"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_command_to_try_answers_with_the_saved_model(tmp_path, capsys, llama, method, template):
    run = Run(folder=tmp_path / 'it\'s "a" $run `é`\x1b')
    model, tokenizer = tiny.model(), tiny.tokenizer(template)
    model.name_or_path = llama
    if method == "lora":
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, lora_alpha=64))
    model.save_pretrained(run.model_dir)
    tokenizer.save_pretrained(run.model_dir)

    results.trained(Screen(), run)
    python, dash_c, program = shlex.split(capsys.readouterr().out.splitlines()[-1])
    exec(program, {})

    prompt = "Hello"
    if template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt)])
    ids = model.generate(input_ids=ids, max_new_tokens=256)[0, ids.shape[1] if template else 0 :]
    assert (python, dash_c) == (sys.executable, "-c")
    assert capsys.readouterr().out == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
