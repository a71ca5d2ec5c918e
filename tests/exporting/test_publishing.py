"""The model card, and uploads to a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import ModelCard, constants

import truetune
from export_kit import export, logits

NAME = "me/model"


class Hub(BaseHTTPRequestHandler):
    """One repository, and the few calls that an upload makes."""

    def do_GET(self):
        hub = self.server
        if "whoami" in self.path:
            return self.reply(
                {"name": "me"}, 200 if "good" in self.headers["Authorization"] else 401
            )
        if hub.private is None:
            return self.reply({}, 404)
        files = [{"rfilename": name} for name in (".gitattributes", *hub.files)]
        return self.reply({"id": NAME, "private": hub.private, "siblings": files})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        address = f"{constants.ENDPOINT}/{NAME}"
        if self.path.endswith("/repos/create"):
            asked = json.loads(body)
            if hub.private is None:
                hub.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            return self.reply({"url": address})
        if "/preupload/" in self.path:
            way = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [file | way for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            if hub.full:
                return self.reply({"error": "Storage limit reached"}, 403)
            _, *files = (json.loads(line)["value"] for line in body.splitlines())
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return self.reply({"commitUrl": f"{address}/commit/0", "commitOid": "0"})
        return self.reply({})

    def reply(self, content, status=200):
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private, server.files, server.full = None, {}, False
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "good")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("out", ["out", "out.gguf"])
def test_a_push_is_private_and_holds_no_row_prompt_or_path(run, hub, tmp_path, out):
    done = export(run, tmp_path / out, push_to_hub=NAME)
    assert hub.private is True
    assert done.url.endswith(NAME)
    weights = done.path if done.path.is_file() else done.path / "model.safetensors"
    assert hub.files[weights.name] == weights.read_bytes()
    assert "README.md" in hub.files
    for secret in ("swordfish", "homefolder", "patients", "What is", str(tmp_path.parent)):
        assert not [name for name, content in hub.files.items() if secret.encode() in content]


def test_what_was_pushed_is_the_whole_model(run, hub, tmp_path):
    export(run, tmp_path / "out", push_to_hub=NAME, public=True)
    assert hub.private is False
    (fetched := tmp_path / "fetched").mkdir()
    for name, content in hub.files.items():
        (fetched / name).write_bytes(content)
    assert (logits(fetched) - logits(run.model_dir)).abs().max() < 2e-5


@pytest.mark.parametrize(
    ("state", "token", "name", "words"),
    [
        ({"private": False}, "good", NAME, "is public. Give --public"),
        ({"private": True, "files": {"old.bin": b""}}, "good", NAME, "never overwritten"),
        ({}, "", NAME, "needs a token"),
        ({}, "expired", NAME, "your token"),
        ({}, "good", "model", "OWNER/NAME"),
    ],
)
def test_a_push_that_cannot_go_well_is_refused_first(
    run, hub, tmp_path, monkeypatch, state, token, name, words
):
    vars(hub).update(state)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(truetune.UsageError, match=words):
        export(run, tmp_path / "out", push_to_hub=name)
    assert not list(tmp_path.iterdir())


def test_a_failed_upload_keeps_the_export(run, hub, tmp_path):
    hub.full = True
    with pytest.raises(truetune.UsageError, match=r"export itself is whole.*Storage limit"):
        export(run, tmp_path / "out", push_to_hub=NAME)
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_the_card_has_the_settings_and_the_results(run, tmp_path):
    done = export(run, tmp_path / "out")
    card = ModelCard.load(done.path / "README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", None)
    assert f"| evaluation loss, step 2 | {run.eval_losses[2]:.4g} |" in card.text
    for said in ("| lr | 0.01 |", "| r | 16 |", str(done.comparison)):
        assert said in card.text
