"""A registry, its file host and a Hugging Face hub, all on loopback, with faults to order."""

import base64
import hashlib
import json
import re
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from support.server import digest

TOKEN, REVISION = "let-me-in", "c0ffee" * 6 + "abcd"


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        status, headers, data, *sent = self.server.limited(self.path) or self.server.answer(
            self, urlsplit(self.path), body
        )
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else data[: sent[0] if sent else None])

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = _serve

    def log_message(self, *arguments):
        pass


class _Mock(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host, self.requests = f"127.0.0.1:{self.server_port}", []
        # By a part of a path: the Retry-After with which its next request gets a 429.
        self.waits = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def limited(self, path):
        for part in [part for part in self.waits if part in path]:
            return 429, {"Retry-After": self.waits.pop(part)}, b"slow down"
        return None

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class FileHost(_Mock):
    def __init__(self):
        super().__init__()
        self.blobs, self.parts = {}, []
        self.takes_ranges = True
        # Each reply breaks off after this many bytes, and none comes once the allowance is spent.
        self.drop_after, self.allowance, self.sent = None, float("inf"), 0

    def answer(self, request, url, body):
        if request.command == "PUT":
            self.parts.append(body)
            return 200, {}, b""
        data, status = self.blobs[url.path[1:]], 200
        if self.takes_ranges and (
            span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        ):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        if self.sent >= self.allowance:
            return 503, {}, b"overloaded"
        self.sent += len(data[: self.drop_after])
        return status, {}, data, self.drop_after


class Registry(_Mock):
    def __init__(self, files):
        super().__init__()
        self.files, self.manifests, self.realm = files, {}, f"http://{self.host}/token"

    def publish(self, model, layers, family="llama", **config):
        """`layers` maps kinds to bytes. Returns the name to pull."""

        def described(media_type, data):
            self.files.blobs[digest(data)] = data
            return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

        config = json.dumps({"model_format": "gguf", "model_family": family} | config).encode()
        manifest = {
            "schemaVersion": 2,
            "config": described("application/vnd.docker.container.image.v1+json", config),
            "layers": [
                described(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()
            ],
        }
        self.manifests[f"/v2/crew/{model}/manifests/latest"] = json.dumps(manifest).encode()
        return f"{self.host}/crew/{model}"

    def answer(self, request, url, body):
        authorization, last = request.headers.get("Authorization", ""), url.path.split("/")[-1]
        if url.path == "/token":
            key, signature = authorization.split(":")
            empty = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
            signed = f"GET,http://{self.host}{request.path},{empty}".encode()
            load_ssh_public_key(f"ssh-ed25519 {key}".encode()).verify(
                base64.b64decode(signature), signed
            )
            return 200, {}, json.dumps({"token": TOKEN}).encode()
        if authorization != f"Bearer {TOKEN}":
            return (
                401,
                {"WWW-Authenticate": f'Bearer realm="{self.realm}",service="s",scope="a b"'},
                b"",
            )
        if "/too-new/" in url.path:
            return 412, {}, b"Please download the latest version at: ollama.com/download"
        if "/uploads/" in url.path:
            return self._upload(request.command, url)
        if request.command == "PUT":
            self.manifests[url.path] = body
            return 201, {}, b""
        if last in self.files.blobs:
            elsewhere = {"Location": f"http://{self.files.host}/{last}"}
            return (200, {}, b"") if request.command == "HEAD" else (307, elsewhere, b"")
        return (200, {}, self.manifests[url.path]) if url.path in self.manifests else (404, {}, b"")

    def _upload(self, method, url):
        if method == "POST":
            return 202, {"Location": url.path + "open"}, b""
        if method == "PATCH":
            return (
                307,
                {"Location": f"http://{self.files.host}/", "Docker-Upload-Location": url.path},
                b"",
            )
        parts, self.files.parts, query = self.files.parts, [], parse_qs(url.query)
        sums = b"".join(hashlib.md5(part).digest() for part in parts)
        assert query["etag"] == [f"{hashlib.md5(sums).hexdigest()}-{len(parts)}"]
        self.files.blobs[query["digest"][0]] = b"".join(parts)
        return 201, {}, b""


class Hub(_Mock):
    def __init__(self, files):
        super().__init__()
        self.files, self.repositories = files, {}

    def answer(self, request, url, body):
        found = re.fullmatch(
            r"(?:/api/models)?/(\S+?/\S+?)/(tree|resolve)/main/?(.*)", unquote(url.path)
        )
        if (
            found[1].startswith("private/")
            and request.headers.get("Authorization") != f"Bearer {TOKEN}"
        ):
            return 401, {}, b"{}"
        if (files := self.repositories.get(found[1])) is None:
            return 404, {}, b"{}"
        if found[2] == "tree":
            entries = [self._entry(*item) for item in files.items()]
            for entry in entries if found[1].startswith("gated/") else ():
                entry["lfs"]["oid"] = "*" * 64
            return 200, {}, json.dumps(entries).encode()
        if found[3] not in files:
            return 404, {}, b"{}"
        data = self.files.blobs[digest(files[found[3]])] = files[found[3]]
        elsewhere = f"http://{self.files.host}/{digest(data)}"
        return 302, {"Location": elsewhere, "X-Repo-Commit": REVISION}, b""

    @staticmethod
    def _entry(path, data):
        git_hash = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        entry = {"type": "file", "path": path, "size": len(data), "oid": git_hash}
        large = {"lfs": {"oid": digest(data)[7:], "size": len(data), "pointerSize": 1}}
        return entry | large if path.endswith((".gguf", ".safetensors")) else entry
