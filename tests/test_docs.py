"""The docs' commands and Python examples run as written, in the order of their page.

Each page gets a folder in which its names, Hub models' too, are tiny models and small files. A new
name needs an entry in `stand_ins`.
"""

import io
import json
import re
import shutil
import sys
import tomllib
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer

import script_runs
import tiny
from docs_kit import PAGES, ROOT, Command, Example, mentions, shell_lines, steps
from run_kit import interrupt, jsonl
from training_kit import SUMS, train
from truetune import Options, UsageError
from truetune.cli import app, main
from truetune.training import readiness

ONLY_PARSED = {
    "needs a TPU": r"--device tpu",
    "needs several GPUs": r"^(?!.*--device cpu).*--(devices|tensor-parallel) ",
    "needs several machines or GPUs": r"\btorchrun ",
    "uploads": r"--push-to-hub",
}
EXTRAS = {r"\.gguf": "gguf", "tensorboard": "tensorboard", "renames": "bitsandbytes"}
STEPS = 2
COMMANDS = typer.main.get_command(app).commands
ROWS = [row | {"answer": f"#### {n}"} for n, row in enumerate(SUMS[:24])]
TICKETS = "text,label\n" + "".join(f"Ticket {n},{['card', 'pin'][n % 2]}\n" for n in range(60))
LOG = [{"step": step, "loss": 3 * 0.95**step + 0.5} for step in range(1, 41)]
SCRIPT = "import doctor_kit\ndoctor_kit.loop(steps=3)\n"
BEFORE_EXAMPLES = {
    "doctor.md": f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import doctor_kit, tiny, torch, truetune
trainer = doctor_kit.trainer("output", tiny.model(), doctor_kit.rows(32), max_steps=3)
model = tiny.model()
optimizer = torch.optim.AdamW(model.parameters())
""",
    "doctor-keras-jax.md": f"""
import itertools, sys
sys.path.insert(0, {str(script_runs.SCRIPTS)!r})
import jax, jax_instructions as job, keras, numpy, truetune
model = keras.Sequential([keras.layers.Embedding(9, 4), keras.layers.Dense(9)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
ids = numpy.random.default_rng(0).integers(0, 9, (8, 7))
rows = ((ids[:, :-1], ids[:, 1:]) for _ in range(6))
train_step, tokenizer = job.step_of(job.OPTIMIZER), None
params, batches = job.initial(numpy.float32), itertools.islice(job.data(shuffle=True), 3)
opt_state = job.OPTIMIZER.init(params)
""",
}
"""The user's own objects, which a page takes for granted."""
OWN_PROCESS = {"doctor.md": (), "doctor-keras-jax.md": ("keras", "jax", "optax")}
"""Pages whose watches last until Python exits, and the packages that they need."""


@pytest.fixture(scope="module")
def stand_ins(llama, tmp_path_factory):
    home = tmp_path_factory.mktemp("docs")
    for name in ("DATA", "examples", "output", "runs", "HuggingFaceTB"):
        (home / name).mkdir()
    for name in ("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        (home / name).symlink_to(llama)
    tiny.save_encoder(home / "sentence-transformers/all-MiniLM-L6-v2")
    for name in ("DATA/rows", "train", "test", "chats", "gsm8k_test"):
        jsonl(home / f"{name}.jsonl", ROWS)
    for name in ("tickets", "new", "banking77_train", "banking77_test"):
        (home / f"{name}.csv").write_text(TICKETS)
    for file in [*ROOT.glob("examples/*.jsonl"), *ROOT.glob("examples/*.yaml")]:
        (home / "examples" / file.name).write_text("".join(file.read_text().splitlines(True)[:24]))
    (home / "output" / "trainer_state.json").write_text(json.dumps({"log_history": LOG}))
    (home / "train.py").write_text(SCRIPT)
    run = train(llama, home / "RUN", home / "DATA", steps=STEPS, eval=0.2)
    for name in ("my-run", "support", "maths"):
        shutil.copytree(run.folder, home / "runs" / name)
    return home


@pytest.fixture
def folder(stand_ins, tmp_path, monkeypatch):
    """The working folder of a page, in which every job is short."""

    def briefly(options, *args, plan=readiness.plan_schedule, **kwargs):
        return plan(replace(options, steps=STEPS), *args, **kwargs)

    monkeypatch.setattr(readiness, "plan_schedule", briefly)
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "page", symlinks=True))
    # `watch` sets these for its script, as Python would.
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    return Path.cwd()


def parse(args):
    """Raises what the command line would, for its flags and for their values."""
    given = COMMANDS[args[0]].make_context(args[0], args[1:]).params
    Options(**{option.name: given.get(option.name) for option in fields(Options)})


def run(command, monkeypatch):
    parse(command.args)
    absent = [m for used, m in EXTRAS.items() if re.search(used, command.line) and not find_spec(m)]
    if absent or any(re.search(pattern, command.line) for pattern in ONLY_PARSED.values()):
        return
    piped = "".join(f"{entry}\n" for entry in LOG) if "explain" in command.args else "Hello\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    with pytest.raises(SystemExit) as ending:
        main(command.args)
    assert ending.value.code == 0, command.line


def follow(text, name, monkeypatch):
    found, names = list(steps(text)), {}
    for step in found:
        if isinstance(step, Command):
            run(step, monkeypatch)
        elif name not in OWN_PROCESS:
            exec(compile(step.code, name, "exec"), names)
    if name in OWN_PROCESS and all(map(find_spec, OWN_PROCESS[name])):
        code = BEFORE_EXAMPLES[name] + "".join(s.code for s in found if isinstance(s, Example))
        done = script_runs.python(Path.cwd(), "-c", code)
        assert done.returncode == 0, done.stderr


def pages(having):
    found = [page for page in PAGES if any(having(page.read_text(encoding="utf-8")))]
    return pytest.mark.parametrize("page", found, ids=lambda page: str(page.relative_to(ROOT)))


@pages(having=steps)
def test_a_page_runs(page, folder, monkeypatch):
    if page.name == "runs.md":  # its RUN is one to carry on
        shutil.rmtree("RUN")
        interrupt("MODEL", "RUN", 1, "DATA")
    follow(page.read_text(encoding="utf-8"), page.name, monkeypatch)


@pages(having=mentions)
def test_commands_in_the_running_text_exist(page):
    for name, *words in mentions(page.read_text(encoding="utf-8")):
        flags = {flag for each in COMMANDS[name].params for flag in each.opts + each.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= flags


def test_extras_and_make_targets_exist():
    lines = "\n".join(line for page in PAGES for line in shell_lines(page.read_text("utf-8")))
    prose = "\n".join(page.read_text("utf-8") for page in PAGES)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert set() < set(re.findall(r"""(?:['"]\.|truetune)\[(\w+)\]""", prose)) <= set(extras)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set() < set(re.findall(r"^make (\S+)", lines, re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize(
    ("block", "error", "said"),
    [
        ("sh\ntruetune eval runs/unknown", AssertionError, "runs/unknown"),
        ("\ntorchrun -m truetune train MODEL DATA --epoch 1", Exception, "No such option"),
        ("sh\nA=1 truetune train MODEL DATA \\\n --device tpu --lr 0", UsageError, "--lr takes"),
        ("sh\ncat log | truetune serve RUN", KeyError, "serve"),
        ("python\nimport truetune\ntruetune.serve()", AttributeError, "serve"),
    ],
)
def test_a_wrong_page_fails(folder, monkeypatch, block, error, said):
    with pytest.raises(error, match=said):
        follow(f"Text\n\n```{block}\n```\n", "new.md", monkeypatch)
