"""A Hugging Face Hub on loopback, whose one repository is a folder."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "owner/tiny"


class MockHub(ThreadingHTTPServer):
    """Any change to `folder` is a new commit. As a proxy, it refuses every tunnel."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent = set()
        """The files that were downloaded whole."""

    def files(self):
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files(), unquote(urlsplit(self.path).path)
        commit = _digest(repr(files).encode())
        if path.startswith(f"/api/models/{NAME}/tree/"):
            self.answer(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                    for name, content in files.items()
                ]
            )
        elif path.startswith(f"/api/models/{NAME}"):
            self.answer({"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        elif path.startswith(f"/{NAME}/resolve/") and (name := path.split("/", 5)[5]) in files:
            content = files[name]
            headers = {"X-Repo-Commit": commit, "ETag": _digest(content)}
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                content = content[first : last + 1]
            elif self.command == "GET":
                self.server.sent.add(name)
            self.answer(content, headers=headers)
        else:
            self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def do_CONNECT(self):
        self.answer({}, 403)

    def answer(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
