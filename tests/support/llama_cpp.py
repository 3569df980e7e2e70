"""llama.cpp's server, as a peer. Its command-line tools print results through a logging thread
that they do not wait for, so on a busy machine they may exit with the end unwritten."""

import subprocess
from contextlib import contextmanager, suppress

import httpx

from support.server import free_port, wait_until
from support.shared import PEERS


@contextmanager
def llama_server(model, *flags):
    """Yields an HTTP client, once the model is loaded. The log is kept beside the model."""
    port, log = free_port(), model.with_suffix(".log")
    command = [PEERS / "tools/bin/llama-server", "-m", model, "--port", str(port), *flags]
    command += ["-c", "512", "-t", "1", "-fa", "off", "-fit", "off", "--no-warmup"]
    with log.open("w") as output:
        peer = subprocess.Popen(command, stdout=output, stderr=output)

    def is_ready():
        assert peer.poll() is None, log.read_text(errors="replace")[-600:]
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
            wait_until(is_ready)
            yield http
    finally:
        peer.kill()
        peer.wait()
