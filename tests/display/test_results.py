import shlex
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from truetune import Finding, Report, Run
from truetune.display import results
from truetune.display.screen import Screen
from truetune.progress import Choice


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


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("task", ["chat", "text"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_command_to_try_answers_with_the_saved_model_and_stops(
    tmp_path, capsys, llama, method, task
):
    run = Run(folder=tmp_path / 'it\'s "a" $run `é`\x1b', choices=[Choice("task", task, "")])
    model, tokenizer = tiny.model(), tiny.tokenizer()
    model.name_or_path = llama
    tokenizer.add_tokens([f"<|new{n}|>" for n in range(tiny.VOCAB + 1 - len(tokenizer))])
    model.resize_token_embeddings(len(tokenizer))
    if method == "lora":
        lora = LoraConfig(
            init_lora_weights=False,
            lora_alpha=64,
            trainable_token_indices=[tiny.VOCAB],
            task_type="CAUSAL_LM",
        )
        model = get_peft_model(model, lora)
    prompt = tokenizer.encode("Hello")
    if task == "chat":
        chat = [{"role": "user", "content": "Hello"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8)[0].tolist()[
        len(prompt) :
    ]
    stop = answer[-1]  # not one of the base model's
    model.generation_config.eos_token_id = [stop]
    for part in (model, model.generation_config, tokenizer):
        part.save_pretrained(run.model_dir)

    results.trained(Screen(), run)
    python, dash_c, program = shlex.split(capsys.readouterr().out.splitlines()[-1])
    exec(program, {})

    expected = tokenizer.decode(answer[: answer.index(stop) + 1], skip_special_tokens=True)
    assert (python, dash_c) == (sys.executable, "-c")
    assert capsys.readouterr().out.removeprefix("Hello") == expected + "\n"
