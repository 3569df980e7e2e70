"""Writes a store as today's Ollama does, with no code of wherry's."""

import json
import os

from support.server import digest

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"


def compact(document):
    return json.dumps(document, separators=(",", ":")).encode()


def reference(manifest, runner, format="gguf"):
    return {
        "mediaType": MANIFEST_TYPE,
        "digest": digest(manifest),
        "runner": runner,
        "format": format,
    }


def listing(*children):
    return compact({"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": children})


class OllamaStore:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True, exist_ok=True)

    def path(self, data):
        return self.root / "blobs" / digest(data).replace(":", "-")

    def blob(self, data):
        self.path(data).write_bytes(data)
        return data

    def layer(self, media_type, data):
        return {"mediaType": media_type, "digest": digest(self.blob(data)), "size": len(data)}

    def manifest(self, *layers, runner=None, **config):
        """Each layer is its kind and its bytes."""
        config = compact({"model_format": "gguf", "model_family": "llama"} | config)
        document = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": self.layer("application/vnd.docker.container.image.v1+json", config),
            "layers": [self.layer(f"application/vnd.ollama.image.{k}", v) for k, v in layers],
        }
        return compact(document | ({"runner": runner} if runner else {}))

    def name(self, model, data, host="ollama.com", tree="manifests-v2", is_link=True):
        path = self.root / tree / host / "library" / model / "latest"
        path.parent.mkdir(parents=True, exist_ok=True)
        # On Windows a link takes a privilege, and Ollama writes a copy without it.
        if is_link and tree == "manifests-v2" and os.name != "nt":
            path.symlink_to(os.path.relpath(self.path(self.blob(data)), path.parent))
        else:
            path.write_bytes(data)
        return path

    def contents(self):
        return {path: path.is_file() and path.read_bytes() for path in self.root.rglob("*")}
