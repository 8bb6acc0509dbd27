"""A failed download of weights prints a one-line error."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import torchvision

from commands import data_flags, run_nopad, write_squares


class TruncatingHandler(BaseHTTPRequestHandler):
    """Sends fewer bytes than its Content-Length, and closes the connection."""

    def do_HEAD(self):
        self.send_response(self.server.status_code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{"b" * 64}"')
        self.send_header("Content-Length", "100000")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(bytes(10))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url, server.status_code = f"http://127.0.0.1:{server.server_port}", 200
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Skip the retry delays.
        yield server
        server.shutdown()


@pytest.mark.parametrize("status_code", [200, 403, 503])
@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", "facebook/detr-resnet-50"),
        ("train", "--data", "."),
        ("train", "--data", ".", "--backbone", "resnet18.a1_in1k"),
    ],
    ids=["convert", "train", "train-backbone"],
)
def test_failed_hub_download_prints_one_line_error(
    server, tmp_path, monkeypatch, arguments, status_code
):
    server.status_code = status_code
    data_flags(tmp_path, write_squares(tmp_path, count=1))  # writes labels.json
    monkeypatch.chdir(tmp_path)
    result = run_nopad(*arguments, "--output", "new")
    assert result.returncode == 1
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("nopad: ")
    # HTTP 403 means that access is denied, which has a different message.
    assert status_code == 403 or "cannot be downloaded" in last_line


def test_truncated_torchvision_download_prints_one_line_error(server, tmp_path, monkeypatch):
    open_url = torch.hub.urlopen
    monkeypatch.setattr(torch.hub, "urlopen", lambda *_, **__: open_url(server.url))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    result = run_nopad("detect", "--model", "ssdlite320_mobilenet_v3_large", tmp_path / "a.jpg")
    assert result.returncode == 1
    assert "cannot be downloaded" in result.stderr.splitlines()[-1]


def test_corrupt_cached_file_error_mentions_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model_name = "ssdlite320_mobilenet_v3_large"
    (cache_directory := tmp_path / "hub/checkpoints").mkdir(parents=True)
    file_name = torchvision.models.get_model_weights(model_name).DEFAULT.url.rpartition("/")[2]
    (cache_directory / file_name).write_bytes(b"PK\x03\x04truncated")
    result = run_nopad("detect", "--model", model_name, tmp_path / "a.jpg")
    assert f"are corrupt: delete their file in {cache_directory}," in result.stderr
