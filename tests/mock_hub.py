"""A model hub on loopback with one model. It has branches, can be gated, and can break off in mid-download."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "mock/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0].removeprefix("/api/models")
        if not f"{path}/".startswith(f"/{NAME}/"):
            return self.refuse(401, "RepoNotFound")
        parts = [unquote(part) for part in path.split("/")[3:]] or ["revision", "main"]
        kind, revision, name = parts[0], parts[1], "/".join(parts[2:])
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if kind == "tree":
            entries = [{"path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
            body = json.dumps([entry | {"type": "file"} for entry in entries]).encode()
        elif kind == "revision":
            body = json.dumps({"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]})
            body = body.encode()
            hub.branches |= hub.next_branches
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "GatedRepo")  # as on the real hub, anyone may list the files
        elif (body := files.get(name)) is None:
            return self.refuse(404, "EntryNotFound")
        elif self.command == "GET":
            hub.sent.append(name)
        self.send_response(200)
        for key, value in {
            "Content-Length": len(body),
            "ETag": digest(body),
            "X-Repo-Commit": commit,
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        broken = name.endswith(".safetensors") and hub.breaks_at is not None
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: int(len(body) * hub.breaks_at)] if broken else body)
                if broken and hub.stalls:
                    self.rfile.read()  # until the client hangs up
        return None

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.next_branches = {}  # where branches move as soon as a client has looked one up
        self.sent = []  # the files that were downloaded
        self.token = None  # with one, the model is gated
        self.breaks_at = None  # the fraction of the weights after which the hub hangs up
        self.stalls = False  # or falls silent

    def push(self, folder, branch="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = digest(repr(sorted((name, digest(data)) for name, data in files.items())).encode())
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit


@contextmanager
def mock_hub(folder=None):
    with Hub() as hub:
        if folder:
            hub.push(folder)
        threading.Thread(target=hub.serve_forever, args=[0.02]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
