"""A stand-in for the Hugging Face Hub on loopback, and a way to run code against it in a fresh process."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`repos` maps "owner/name" to {path: bytes}. `downloads` lists each (repo, path) that was fetched."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.downloads, self.home = {}, [], home
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        self.repos[repo] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    def commit(self, repo):
        return hashlib.sha1(b"".join(k.encode() + v for k, v in sorted(self.repos[repo].items()))).hexdigest()

    @property
    def environment(self):
        settings = {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "HF_TOKEN": "test", "HF_HUB_DISABLE_XET": "1"}
        return {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings

    def run(self, code, *arguments, without=()):
        """Run Python in a fresh process that cannot import the modules `without`. Returns its last line, as JSON."""
        prelude = f"import json, sys\nsys.modules.update(dict.fromkeys({list(without)!r}))\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, cwd=self.home, capture_output=True, text=True, input="")
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout.splitlines()[-1])


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        route = re.fullmatch(
            r"/(?:api/models/)?([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", unquote(urlsplit(self.path).path)
        )
        if not route or route[1] not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        repo, action, _, path = route.groups()
        files, commit = self.server.repos[repo], self.server.commit(repo)
        if action == "tree":
            found = {name: data for name, data in files.items() if name.startswith(path)}
            entries = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in found.items()
            ]
            return self.reply(entries)
        if action != "resolve":
            return self.reply(
                {"id": repo, "sha": commit, "tags": [], "siblings": [{"rfilename": name} for name in files]}
            )
        if path not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            self.server.downloads.append((repo, path))
        return self.reply(files[path], ETag=f'"{hashlib.sha1(files[path]).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'user'}/{request['name']}"
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{self.server.url}/{repo}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if "/commit/" in path:
            repo = "/".join(path.split("/")[3:5])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.server.repos[repo][line["value"]["path"]]
            commit = self.server.commit(repo)
            return self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{commit}", "commitOid": commit})
        return self.reply({})


@contextmanager
def running(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        yield hub
        hub.shutdown()
