"""The key with which this machine signs in to registries."""

import base64
import hashlib
import os
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from wherry.config import StoreConfig
from wherry.errors import WherryError
from wherry.system.files import publish, scratch_file


def public_key(config: StoreConfig) -> str:
    """The public key as OpenSSH writes it, and as a registry's settings page takes it."""
    form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return _private_key(config).public_key().public_bytes(*form).decode()


def authorization(config: StoreConfig, url: str) -> str:
    """The header that proves to a registry's token service that we sent a GET of `url`."""
    empty_body = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
    signature = _private_key(config).sign(f"GET,{url},{empty_body}".encode())
    return f"{public_key(config).split()[1]}:{base64.b64encode(signature).decode()}"


def _private_key(config: StoreConfig) -> Ed25519PrivateKey:
    """Ollama's key, which the user's account already knows, or else one of our own."""
    path = config.ollama_key if os.access(config.ollama_key, os.R_OK) else config.own_key
    if not path.exists():
        _generate(path)
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise WherryError(f"{path} is not an Ed25519 key without a password; move it away")
    return key


def _generate(path: Path) -> None:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
    with scratch_file(path.parent) as scratch:
        scratch.touch(0o600)
        key = Ed25519PrivateKey.generate()
        scratch.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
        publish(scratch, path)
