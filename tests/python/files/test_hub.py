"""Hub names, through the real client and a hub of our own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import huggingface_hub
import nybble
import pytest
from nybble._base import hub

from support import run

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
FILES = ["config.json", "model.safetensors", "LICENSE", "pytorch_model.bin", "second/model.safetensors"]
EMPTY_SAFETENSORS = (8).to_bytes(8, "little") + b"{}      "


def data_of(commit, name):
    return EMPTY_SAFETENSORS if name.endswith("safetensors") else json.dumps({"commit": commit}).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        words = unquote(urlparse(self.path).path).strip("/").split("/")
        commit = next(
            (commit for name, commit in COMMITS.items() if name in words or commit in words), COMMITS["main"]
        )
        if "resolve" in words and "gated" in words:
            return self.answer(b"", 401, {"X-Error-Code": "GatedRepo"})
        if "resolve" in words:
            data = data_of(commit, "/".join(words[words.index("resolve") + 2 :]))
            return self.answer(
                data, headers={"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
            )
        if "tree" in words:
            listed = [(name, data_of(commit, name)) for name in FILES]
            found = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in listed
            ]
        else:
            found = {"id": words[2], "sha": commit, "siblings": [{"rfilename": name} for name in FILES]}
        return self.answer(json.dumps(found).encode())

    do_HEAD = do_GET

    def answer(self, data, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _own_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield
        server.shutdown()


@pytest.mark.parametrize("name", ["gpt2", "someone/model"])
def test_a_name_brings_safetensors_and_their_companions(name):
    assert {"config.json", "model.safetensors", "LICENSE"} == {
        path.name for path in Path(hub.resolve(name)).iterdir() if path.is_file()
    }


def test_a_subfolder_is_fetched_alone():
    folder = Path(hub.resolve("gpt2", subfolder="second"))
    assert [path.name for path in folder.parent.rglob("*")] == ["second", "model.safetensors"]


def test_the_command_takes_a_revision(tmp_path):
    run("inspect", "gpt2", "--revision", "v2")
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [COMMITS["v2"]]


def test_a_gated_repository_says_so():
    with pytest.raises(nybble.Error, match=r"gated.*hf auth login"):
        hub.resolve("someone/gated")


def test_a_cache_that_transformers_filled_serves_offline(monkeypatch):
    expected = huggingface_hub.snapshot_download("gpt2", allow_patterns=["config.json", "model.safetensors"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.resolve("gpt2") == expected
