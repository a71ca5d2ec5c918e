import json
import re

import pytest

import tiny
from benchmarks import optimisations, speed, table, whole_job, workloads


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    questions = "".join(f"Card {n}?,{'lost' if n % 3 else 'late'}\n" for n in range(70))
    (folder / "banking77_train.csv").write_text(f"text,category\n{questions}")
    sums = [{"question": f"{n} + {n}?", "answer": "so " * (n % 5) + str(2 * n)} for n in range(70)]
    write_lines(folder / "gsm8k_train.jsonl", sums)
    chat = [
        {"role": "system", "content": "Policy."},
        {"role": "user", "content": "Help"},
        {"role": "assistant", "tool_calls": ["find"]},
        {"role": "tool", "content": "Found"},
        {"role": "assistant", "content": "Done"},
    ]
    write_lines(folder / "sys_tools_retail.jsonl", [{"messages": chat, "tools": ["find"]}] * 5)
    (folder / "text_wiki_demo.txt").write_text("0123456789" * 1000)
    return folder


def trained_text(row):
    return tiny.tokenizer().decode([token for token in row["labels"] if token != -100])


def test_an_agent_row_trains_its_calls_and_answers_only(data, llama):
    rows = workloads.build("agent", data, workloads.load_tokenizer(llama))
    assert len(rows) == 4
    assert 'Policy.["find"]' in tiny.tokenizer().decode(rows[0]["input_ids"])
    assert trained_text(rows[0]) == '["find"]<|im_end|>Done<|im_end|>'


def test_long_rows_are_consecutive_windows(data, llama):
    rows = workloads.build("long", data, workloads.load_tokenizer(llama))
    text = "".join(tiny.tokenizer().decode(row["input_ids"]) for row in rows)
    assert text == ("0123456789" * 1000)[: 4 * 2048]


def test_the_tools_do_the_same_work_and_a_failing_one_ends_no_other(data, llama, tmp_path, capsys):
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\necho 'No module named unsloth' >&2\nexit 1\n")
    broken.chmod(0o755)
    out = tmp_path / "speed.json"
    call = f"""--device cpu --tools unsloth truetune trl-best --workloads intent math --steps 1
        --precision fp32 --model {llama} --tokenizer {llama} --data {data}
        --unsloth-python {broken} --json {out}"""

    assert speed.main(call.split()) == 1

    results = {(r["tool"], r["workload"]): r for r in json.loads(out.read_text())["results"]}
    for workload in ("intent", "math"):
        own, peer = results["truetune", workload], results["trl-best", workload]
        assert own["first_loss"] == pytest.approx(peer["first_loss"], abs=1e-4)  # TRL rounds
        assert own["settings"]["engine"].startswith("fast")
        assert peer["settings"]["checkpointing"] == "False"
        assert "No module named unsloth" in results["unsloth", workload]["error"]
    assert "| `math` | 1 after 1 | failed |" in capsys.readouterr().out


def test_a_classifier_in_4_bits_at_the_peers_memory(data, llama, tmp_path):
    out = tmp_path / "speed.json"
    call = f"""--device cpu --workloads classify --method qlora --max-memory peer --steps 1
        --micro-batch 32 --precision fp32 --model {llama} --tokenizer {llama} --data {data}
        --json {out}"""
    assert speed.main(call.split()) == 0
    peer, own = json.loads(out.read_text())["results"]
    limit = float(re.search(r"of (\S+) GiB", own["settings"]["micro-batch"])[1])
    assert limit == pytest.approx(1.1 * peer["peak_gib"], abs=0.06)  # it is printed to 0.1


def test_a_whole_job_is_timed_beside_a_peer(data, llama, tmp_path, capsys):
    call = f"--device cpu --jobs math:9 --micro-batch 2 --model {llama} --data {data}"
    whole_job.main([*call.split(), "--log", str(tmp_path / "log")])
    assert re.search(r"`math` \| 9 \| \d+ \| 3 \| \S+ s \| \S+ s", capsys.readouterr().out)


def test_every_optimisation_gives_the_same_loss(data, llama, capsys):
    call = f"--device cpu --steps 1 --precision fp32 --model {llama} --tokenizer {llama}"
    optimisations.main([*call.split(), "--data", str(data), "--workloads", "math", "--profile"])
    out, err = capsys.readouterr()
    assert 50 < sum(map(float, re.findall(r"([\d.]+)%", out))) < 101
    losses = re.findall(r"loss (\S+)", err)
    assert len(losses) >= 3 and len(set(losses)) == 1


def report(**speeds):
    rest = {"peak_gib": 1, "call_seconds": 1, "first_loss": 1, "hardware": "x", "versions": {}}
    results = [
        {"tool": tool, "workload": name, **({"tokens_per_second": n} if n else {"error": "no"})}
        for tool, pair in speeds.items()
        for name, n in zip("ab", pair, strict=True)
    ]
    steps = {name: {"warmup": 1, "step_tokens": [9, 9, 9]} for name in "ab"}
    setup = {
        "model": "m",
        "method": "lora",
        "precision": "fp32",
        "tools": list(speeds),
        "workloads": steps,
    }
    return table.markdown(setup, [result | rest for result in results])


def test_ratios_are_against_the_best_peer_of_each_workload():
    text = report(truetune=(80, 20), trl=(10, 5), unsloth=(5, 10))
    assert "| `a` | 2 after 1 | 80 | 10 | 5 | 8.00 |" in text
    assert "| `b` | 2 after 1 | 20 | 5 | 10 | 2.00 |" in text
    assert "| geometric mean |  |  |  |  | 4.00 |" in text


def test_there_is_no_ratio_where_a_peer_failed():
    text = report(truetune=(80, 20), trl=(10, 5), unsloth=(5, None))
    assert "| `b` | 2 after 1 | 20 | 5 | failed |  |" in text
    assert "geometric mean" not in text
