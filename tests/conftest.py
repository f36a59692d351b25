import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from simdist.models.names import named_model


@pytest.fixture
def dask_address(tmp_path):
    """Of a cluster in this process, to which all is still pickled."""
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options |= {"processes": False, "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        yield cluster.scheduler_address


class MockHub(ThreadingHTTPServer):
    """A Hugging Face Hub on loopback. `models` maps an id to its files, or to a status and an error code."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.requests = {}, []
        self.is_awake = threading.Event()
        self.is_awake.set()

    def answer(self, path):
        hub_id, _, name = path.removeprefix("/").partition("/resolve/main/")
        files = self.models.get(hub_id, (401, "RepoNotFound"))
        if isinstance(files, tuple):
            return *files, b""
        if name not in files:
            return 404, "EntryNotFound", b""
        return 200, "", (files[name] if isinstance(files[name], str) else json.dumps(files[name])).encode()


class _HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        self.server.is_awake.wait()
        status, code, body = self.server.answer(self.path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub and an empty cache, for this process and those that it starts."""
    from huggingface_hub import constants

    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cache = str(tmp_path / "hub-cache")
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }.items():
            monkeypatch.setenv(name, value)
        named_model.cache_clear()
        yield server
        named_model.cache_clear()
        server.is_awake.set()
        server.shutdown()
