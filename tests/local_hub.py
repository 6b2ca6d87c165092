"""A stand-in for the Hugging Face hub on loopback, written from the requests that huggingface_hub's source makes.

Large files go through Git LFS. It doesn't speak Xet, which the client is told not to use.
"""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import yaml
from huggingface_hub import constants, get_session

TOKEN, OWNER = "hf_made_up_for_tests", "acme"
_REPO = r"([\w.-]+/[\w.-]+)"
_IN_LFS = (".safetensors", ".onnx", ".data", ".model")


class RefusalError(Exception):
    """A status, the hub's code for the error, and a message."""


@dataclass
class Repository:
    private: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)

    @property
    def head(self):
        return [*self.commits][-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[os.urandom(20).hex()] = files

    def at(self, revision):
        if (commit := self.head if revision in (None, "main") else revision) not in self.commits:
            raise RefusalError(404, "RevisionNotFound", "Invalid rev id")
        return commit, self.commits[commit]


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # the client downloads in eight threads, and a connection that is dropped waits a second

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.requests = {}, {}, []
        self.before_commit = lambda: None

    def add(self, name, files=(), private=True):
        self.repositories[name] = Repository(private)
        self.repositories[name].commit({".gitattributes": b"*.safetensors filter=lfs\n", **dict(files)})
        return self.repositories[name]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, self.extra = unquote(urlsplit(self.path).path), {}
        self.server.requests.append(f"{self.command} {path}")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            for pattern, route in ROUTES.items():
                if match := re.fullmatch(pattern, f"{self.command.replace('HEAD', 'GET')} {path}"):
                    return self.send(200, route(self, *match.groups()))
            raise RefusalError(404, "", "no such route")
        except RefusalError as refusal:
            status, code, message = refusal.args
            self.extra |= {"X-Error-Code": code, "X-Error-Message": message}
            return self.send(status, {"error": message, "url": self.extra.pop("url", None)})

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, status, content):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass

    def find(self, name, to_write=False):
        """A private repository looks like a missing one."""
        found = self.server.repositories.get(name)
        if to_write:
            self.check_may_write(name)
        if found is None or (found.private and self.headers.get("Authorization") != f"Bearer {TOKEN}"):
            raise RefusalError(401, "RepoNotFound", "Repository not found")
        return found

    def check_may_write(self, name):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise RefusalError(401, "", "Invalid credentials in Authorization header")
        if not name.startswith(f"{OWNER}/"):
            raise RefusalError(403, "", "You don't have the rights to create a model under this namespace")

    def create(self):
        asked = json.loads(self.body)
        self.check_may_write(name := f"{asked['organization']}/{asked['name']}")
        address = f"{self.server.address}/{name}"
        if name in self.server.repositories:
            self.extra["url"] = address
            raise RefusalError(409, "", "You already created this model repo")
        self.server.add(name, private=asked.get("private", asked.get("visibility") == "private"))
        return {"url": address}

    def info(self, name, revision):
        commit, files = (found := self.find(name)).at(revision)
        return {"id": name, "sha": commit, "private": found.private, "siblings": [{"rfilename": n} for n in files]}

    def tree(self, name, revision):
        files = self.find(name).at(revision)[1]
        return [{"type": "file", "path": n, "size": len(file), "oid": _oid(file)} for n, file in files.items()]

    def resolve(self, name, revision, path):
        commit, files = self.find(name).at(revision)
        self.extra["X-Repo-Commit"] = commit
        if path not in files:
            raise RefusalError(404, "EntryNotFound", "Entry not found")
        self.extra["ETag"] = f'"{_oid(files[path])}"'
        return files[path]

    def validate_card(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if not all(re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) for name in metadata.get("base_model", [])):
            raise RefusalError(400, "", "base_model is not a model id")
        return {"errors": [], "warnings": []}

    def upload_modes(self, name):
        self.find(name, to_write=True)
        modes = {file["path"]: "lfs" if file["path"].endswith(_IN_LFS) else "regular" for file in self.json("files")}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def lfs_batch(self, name):
        self.find(name, to_write=True)
        return {
            "objects": [
                each | {"actions": {"upload": {"href": f"{self.server.address}/lfs/{each['oid']}"}}}
                for each in self.json("objects")
            ]
        }

    def lfs_upload(self, _):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        return {}

    def commit(self, name):
        self.server.before_commit()
        files = dict((found := self.find(name, to_write=True)).files)
        for key, value in (json.loads(line).values() for line in self.body.splitlines()):
            if key == "header":
                if value.get("parentCommit", found.head) != found.head:
                    raise RefusalError(412, "", "A commit has happened since. Please refresh and try again.")
            elif key == "deletedFile":
                del files[value["path"]]
            elif key == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        found.commit(files)
        return {"commitUrl": f"{self.server.address}/{name}/commit/{found.head}", "commitOid": found.head}

    def json(self, key):
        return json.loads(self.body)[key]


ROUTES = {
    "POST /api/repos/create": Handler.create,
    "POST /api/validate-yaml": Handler.validate_card,
    rf"GET /api/models/{_REPO}(?:/revision/(\w+))?": Handler.info,
    rf"GET /api/models/{_REPO}/tree/(\w+)": Handler.tree,
    rf"GET /{_REPO}/resolve/(\w+)/(.+)": Handler.resolve,
    rf"POST /api/models/{_REPO}/preupload/main": Handler.upload_modes,
    rf"POST /{_REPO}\.git/info/lfs/objects/batch": Handler.lfs_batch,
    r"PUT /lfs/(\w+)": Handler.lfs_upload,
    rf"POST /api/models/{_REPO}/commit/main": Handler.commit,
}


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextmanager
def local_hub(home):
    """Points this process's hub client at a new stand-in, with a made-up token and an empty cache in `home`."""

    def stay_local(request):
        assert str(request.url).startswith(f"{hub.address}/"), f"a request for {request.url}"

    with ExitStack() as stack:
        hub = stack.enter_context(Hub())
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(hub.shutdown)
        settings = {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # the environment's is meant for another hub
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        stack.enter_context(patch.multiple(constants, **settings))
        stack.enter_context(patch.dict(os.environ, HF_TOKEN=TOKEN, HF_ENDPOINT=hub.address))
        hooks = get_session().event_hooks
        stack.enter_context(patch.dict(hooks, request=[stay_local, *hooks["request"]]))
        yield hub
