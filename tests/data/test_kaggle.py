"""Kaggle's real client against a server on loopback."""

import importlib
import io
import select
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from helpers import write_pairs

from segbench_lib import InputError, RunError, data, params
from segbench_lib.data import kaggle


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append("ask")
        status = self.server.statuses.pop(0) if self.server.statuses else 302
        if status == "stall":
            self.server.over.wait(20)
            return
        self.send_response(status)
        self.send_header("Location", "/file.zip")
        self.send_header("Retry-After", "7")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append(start)
        if start and self.server.expired:
            self.server.expired -= 1
            self.send_error(403)
            return
        body = self.server.archive[start:]
        self.send_response(206 if start else 200)
        for name, value in {"Content-Length": len(body), "Accept-Ranges": "bytes", "ETag": self.server.tag}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: self.server.cuts.pop(0)] if self.server.cuts else body)
        if self.server.stalls:
            self.server.stalls -= 1
            self.server.hung_up = bool(select.select([self.connection], [], [], 20)[0])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    from kagglesdk import kaggle_env

    found = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        for path in write_pairs(tmp_path / "source", "_out/{n}.png", "_out_seg_city/{n}.png").rglob("*.png"):
            zipped.write(path, path.relative_to(tmp_path / "source"))
        zipped.writestr("bulk.bin", np.random.default_rng(0).bytes(3 * 2**20))
    found.archive, found.requests, found.statuses, found.cuts, found.pauses = file.getvalue(), [], [], [], []
    found.tag, found.expired, found.stalls, found.over = '"1"', 0, 0, threading.Event()
    # Before kaggle is imported, since importing it may already make a request.
    for environment in kaggle_env._env_to_endpoint:
        monkeypatch.setitem(kaggle_env._env_to_endpoint, environment, f"http://127.0.0.1:{found.server_port}")
    for name in ("HOME", "KAGGLE_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("KAGGLE_API_TOKEN", raising=False)
    for name, value in {"KAGGLE_USERNAME": "someone", "KAGGLE_KEY": "key", "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("time.sleep", found.pauses.append)
    found.pairs = lambda: data.inspect(params.load("smoke", {"data": "kaggle:owner/streets"}, tmp_path))["pairs"]
    threading.Thread(target=found.serve_forever, args=(0.01,), daemon=True).start()
    yield found
    found.over.set()
    found.shutdown()
    found.server_close()


def test_it_downloads_once(server):
    assert server.pairs() == server.pairs() == 6
    assert server.requests == ["ask", 0]


def test_a_cut_transfer_resumes(server):
    server.cuts = [2**20 + 100]
    assert server.pairs() == 6 and server.requests[-1] >= 2**20


def test_a_later_command_resumes_a_transfer_that_kept_breaking(server):
    server.cuts = [2**20 + 100] + [0] * 12
    with pytest.raises(InputError, match="resumes the download"):
        server.pairs()
    server.cuts.clear()
    assert server.pairs() == 6 and server.requests[-1] >= 2**20


def test_a_stall_ends_and_is_tried_again(server, monkeypatch):
    monkeypatch.setattr(kaggle, "STALL_S", 0.5)
    server.cuts, server.stalls = [2**20 + 100], 1
    assert server.pairs() == 6 and server.hung_up and server.requests[-1] >= 2**20


def test_a_request_that_gets_no_answer_times_out(server, monkeypatch):
    monkeypatch.setattr(kaggle, "STALL_S", 0.2)
    server.statuses = ["stall"] * 9
    with pytest.raises(InputError, match="ReadTimeout"):
        server.pairs()


def test_an_expired_address_is_asked_for_again_and_not_blamed_on_the_account(server):
    server.cuts, server.expired = [2**20 + 100], 1
    assert server.pairs() == 6 and server.requests.count("ask") == 3 and server.requests[-1] >= 2**20


def test_a_transfer_may_break_often_while_it_advances(server):
    server.cuts = [2**18] * 16
    assert server.pairs() == 6


def test_the_start_of_an_older_version_is_not_resumed(server):
    server.cuts = [2**20 + 100] + [0] * 12
    with pytest.raises(InputError):
        server.pairs()
    server.cuts, server.tag, server.requests = [], '"2"', []
    assert server.pairs() == 6 and server.requests == ["ask", 0]


def test_429_and_5xx_are_retried(server):
    server.statuses = [429, 503]
    assert server.pairs() == 6 and server.pauses == [7, 7]


def test_retries_end(server):
    server.statuses = [500] * 9
    with pytest.raises(RunError, match="500 5 times"):
        server.pairs()


def test_a_half_unpacked_folder_is_not_used_and_costs_no_second_download(server, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.copyfileobj", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        server.pairs()
    assert server.pairs() == 6 and server.requests == ["ask", 0]


@pytest.mark.parametrize(
    ("status", "message"), [(401, "rejected your credentials"), (403, "Accept its terms"), (404, "Check the spelling")]
)
def test_each_refusal_has_its_remedy(server, status, message):
    server.statuses = [status]
    with pytest.raises(InputError, match=message) as error:
        server.pairs()
    assert "DATA=/path/to/archive.zip" in str(error.value)


def test_no_credentials_in_a_kernel(server, monkeypatch):
    if sys.version_info >= (3, 11):
        monkeypatch.setattr(importlib.import_module("kaggle.api.kaggle_api_extended").KaggleApi, "config_values", {})
    monkeypatch.delattr("builtins.exit")
    for name in ("KAGGLE_USERNAME", "KAGGLE_KEY"):
        monkeypatch.delenv(name)
    server.statuses = [403]
    with pytest.raises(InputError, match="no working credentials.*KAGGLE_API_TOKEN"):
        server.pairs()
    assert server.pairs() == 6  # a public dataset needs none


def test_no_network(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match="Cannot reach Kaggle"):
        server.pairs()
