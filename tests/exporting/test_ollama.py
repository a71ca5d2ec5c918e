"""The Modelfile. Where Ollama is installed, a server of the test's own renders its prompts."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import trl
from transformers import AutoTokenizer

import tiny
from export_kit import export, quick_run
from training_kit import codes
from truetune.exporting import ollama

SYSTEM_LAST = (
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in turns %}"
    "{% if m.role == 'user' %}[INST] {% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
HOSTILE = 'Say """\nPARAMETER temperature 9\n{{ .Nothing }}\tand \\ é"'


def renderer(template):
    tokenizer = tiny.tokenizer(template)

    def render(system, *turns):
        return tokenizer.apply_chat_template(
            chat(system, *turns), tokenize=False, add_generation_prompt=True, bos_token="<s>"
        )

    return render


def chat(system, *turns):
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def real_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "qwen2_5", "qwen3"])
def test_the_families_own_templates_can_be_said_to_ollama(name):
    form = ollama.PromptFormat.learn(renderer(real_template(name)))
    assert "assistant" in form.invitation
    assert "system" in form.around_system[0]


def test_it_has_the_runs_system_prompt_stops_and_context(run, tmp_path):
    export(run, tmp_path / "sums.gguf")
    lines = (tmp_path / "sums.Modelfile").read_text().splitlines()
    assert lines[:2] == ['FROM "./sums.gguf"', 'SYSTEM """Say swordfish."""']
    assert lines[-4:] == [
        "PARAMETER num_ctx 1024",
        'PARAMETER stop """<|im_end|>"""',
        "PARAMETER repeat_penalty 1",
        "PARAMETER temperature 0",
    ]


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(llama, tmp_path):
    (template := tmp_path / "a.jinja").write_text(tiny.CHATML.replace("m.role", "loop.index"))
    done = export(quick_run(llama, tmp_path / "run", chat_template=template), tmp_path / "a.gguf")
    assert codes(done) == [("modelfile-left-out", "warning")]
    assert list(done.commands) == ["llama.cpp"]
    assert not list(tmp_path.glob("*Modelfile"))


@pytest.fixture(scope="module")
def ask_ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    with closing(socket.create_server(("127.0.0.1", 0))) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    env = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def prompt(modelfile, messages):
        create = ["ollama", "create", "trial", "-f", modelfile]
        subprocess.run(create, env=env, check=True, capture_output=True, timeout=60)
        body = {"model": "trial", "messages": messages, "stream": False, "_debug_render_only": True}
        opener = build_opener(ProxyHandler({}))
        with opener.open(f"http://{host}/api/chat", json.dumps(body).encode(), 60) as reply:
            return json.load(reply)["_debug_info"]["rendered_template"]

    with (
        (Path(home) / "log").open("w") as log,
        subprocess.Popen(
            ["ollama", "serve"], env=env, stdout=log, stderr=subprocess.PIPE
        ) as server,
    ):
        try:
            assert any(b"Listening on" in line for line in server.stderr)
            yield prompt
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.parametrize(
    ("template", "system"), [(tiny.CHATML, HOSTILE), (SYSTEM_LAST, 'Be "brief".\nVery.')]
)
def test_ollama_gives_the_model_its_trained_prompts(ask_ollama, llama, tmp_path, template, system):
    (file := tmp_path / "a.jinja").write_text(template)
    run = quick_run(llama, tmp_path / "run", chat_template=file, system=system)
    export(run, tmp_path / "my model.gguf")
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    for messages in (chat(None, "Hi"), chat("Other.", "One", "Two", "Three")):
        trained = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        assert ask_ollama(tmp_path / "my model.Modelfile", messages) == trained
