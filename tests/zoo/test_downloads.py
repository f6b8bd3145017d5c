"""Downloads, from a server on loopback that also plays the Hugging Face hub."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from untranspose import BadInputError, zoo
from untranspose.zoo.download import fetch
from untranspose.zoo.job import Source

COMMIT = "c" * 40


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def server(folder, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.partition("?")[0].rpartition("/")[2]
            if self.path.startswith("/signed/") and not self.path.endswith("?token=secret"):
                return self.send_error(403)
            if (self.command, self.path) in server.busy:
                server.busy.remove((self.command, self.path))
                return self.send_error(503)
            if not file.is_file():
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(file.stat().st_size))
            self.send_header("ETag", sha256(file))
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return file

        def do_GET(self):
            if file := self.do_HEAD():
                server.served.append(self.path)
                self.wfile.write(file.read_bytes())

        def log_message(self, *_):
            pass

    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))  # between retries
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.served, server.busy = f"http://127.0.0.1:{server.server_port}", [], set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_downloaded_once_and_again_if_the_copy_is_damaged(add, server, capsys):
    model = add("a")
    source = Source(url=f"{server.url}/a.onnx", sha256=sha256(model))
    assert fetch(source).read_bytes() == model.read_bytes()
    assert "100%" in capsys.readouterr().err
    fetch(source).write_bytes(b"damaged")
    assert len(server.served) == 1
    assert fetch(source).read_bytes() == model.read_bytes()


def test_a_wrong_or_absent_file_is_a_failed_row(folder, add, server):
    add("a")
    wrong = f'sha256 = "{"0" * 64}"'
    (folder / "zoo.toml").write_text(f"""format_version = 1
        models.absent = {{ url = "{server.url}/b.onnx?token=secret", {wrong} }}
        models.local = {{ path = "a.onnx", {wrong} }}
        models.remote = {{ url = "{server.url}/a.onnx", {wrong} }}""")
    absent, local, remote = zoo.run(folder / "zoo.toml").regressions
    assert "404" in absent.message
    assert "secret" not in absent.message
    assert sha256(folder / "a.onnx") in local.message
    assert sha256(folder / "a.onnx") in remote.message


def test_local_external_data_is_checked(add):
    model = add("a", save_as_external_data=True, location="w")
    with pytest.raises(BadInputError, match="the manifest says 00"):
        fetch(Source(str(model), external_data={"w": "0" * 64}))


def test_models_come_with_their_external_data_from_a_busy_server(folder, add, server, tmp_path):
    model = add("a", save_as_external_data=True, location="w")
    pinned = f'sha256 = "{sha256(model)}", external_data.w = "{sha256(folder / "w")}"'
    (tmp_path / "zoo.toml").write_text(f"""format_version = 1
        models.hub = {{ huggingface = "maker/net", path = "onnx/a.onnx", revision = "{COMMIT}", {pinned} }}
        models.unlisted = {{ huggingface = "maker/other", path = "a.onnx", revision = "main" }}
        models.web = {{ url = "{server.url}/signed/a.onnx?token=secret", {pinned} }}""")
    hub, other = f"/maker/net/resolve/{COMMIT}/onnx", "/maker/other/resolve"
    server.busy |= {("GET", "/signed/w?token=secret"), ("HEAD", f"{hub}/a.onnx"), ("GET", f"{hub}/w")}
    # The hub's client reads its settings when it is imported, hence a process.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-m", "untranspose", "zoo", tmp_path / "zoo.toml"], env=environment, check=True)
    assert not server.busy
    assert sorted(server.served) == [
        *(f"{hub}/a.onnx", f"{hub}/w", f"{other}/{COMMIT}/w", f"{other}/main/a.onnx"),
        *("/signed/a.onnx?token=secret", "/signed/w?token=secret"),
    ]
