"""Downloading, and then working offline, against a Hub of our own on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fake_hub
import pytest
from helpers import launch

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """The calls that `datasets` makes, on the repositories under self.server.root."""

    def do_GET(self):
        url = urlsplit(self.path)
        call = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", unquote(url.path))
        repository = self.server.root / call[1] if call else None
        if not repository or not (repository / (call[3] or "")).exists():
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        target = repository / (call[3] or "")
        if call[2] == "resolve":
            content = target.read_bytes()
            return self.reply(content, 200, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT})
        paths = (
            target.glob("*") if call[2] == "tree" and "recursive=true" not in url.query.lower() else target.rglob("*")
        )
        entries = [
            dict(
                type="file" if p.is_file() else "directory",
                path=str(p.relative_to(repository)),
                size=p.stat().st_size,
                oid="0",
            )
            for p in paths
        ]
        if call[2] == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            entries = [entry for entry in entries if re.search(rf"paths={re.escape(entry['path'])}(&|$)", asked)]
        self.reply(json.dumps(entries if call[2] in ("tree", "paths-info") else dict(id=call[1], sha=COMMIT)).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_sets_that_were_downloaded_once_are_trained_on_and_scored_offline(tmp_path, coin):
    fake_hub.benchmarks(tmp_path / "hub")
    fake_hub.gsm8k(tmp_path / "hub", 4, answer=1)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path / "hub"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= dict(
        HF_ENDPOINT=address, HF_HOME=str(tmp_path / "home"), HF_HUB_CACHE=str(tmp_path / "home" / "hub")
    )
    environment |= dict(SLS_CACHE=str(tmp_path / "cache"), HF_UPDATE_DOWNLOAD_COUNTS="0")
    # `datasets` also asks another host for a set's sizes, which must not be reached.
    script = (
        "import datasets, run_folder, sls; datasets.config.USE_PARQUET_EXPORT = False; run_folder.run_command(sls.main)"
    )
    flags = ["--model", coin["model"], "--data", "openai/gsm8k", "--max_new_tokens", 6, "--batch_size", 4]
    flags += ["--bench", "math500", "aime25", "gpqa", "aime24"]  # JSON Lines twice, CSV and Parquet

    def scores(name, offline):
        launch("-c", script, *flags, "--out", tmp_path / name, env=environment | {"HF_HUB_OFFLINE": offline})
        return json.loads((tmp_path / name / "benchmarks" / "results.json").read_text())["benchmarks"]

    online = scores("online", "0")
    server.shutdown()
    server.server_close()
    assert list(online) == ["math500", "aime25", "gpqa", "aime24"] and scores("offline", "1") == online
