import os
import shutil
import subprocess
from itertools import takewhile

import pytest

from support.server import WHERRY, Server


def test_origins_and_hosts(tmp_path):
    with Server(tmp_path, OLLAMA_ORIGINS="https://*.crew.example, chrome-extension://*") as server:

        def status(**headers):
            return server.http.get("/api/tags", headers=headers).status_code

        for origin in ("https://a.crew.example", "chrome-extension://abc", "http://[::1]:3000"):
            assert status(origin=origin) == 200
        for origin in ("null", "https://crew.example.net", "http://localhost.example", "http://["):
            assert status(origin=origin) == 403
        assert (status(host="box.local:1"), status(host="box.example")) == (200, 403)
        asking = {"origin": "app://x", "access-control-request-headers": "x-api-key"}
        allowed = server.http.options("/v1/messages", headers=asking).headers
        assert allowed["access-control-allow-headers"] == "x-api-key"
        assert "WHERRY_API_KEY" not in server.log


@pytest.mark.parametrize(("key", "warns"), [("", True), ("secret", False)])
def test_a_server_that_others_can_reach_warns_if_it_has_no_key(key, warns):
    # With a network of its own, in which there are no others.
    alone = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("this system gives no process a network of its own")
    env = {"WHERRY_HOST": "0.0.0.0", "WHERRY_API_KEY": key, "OLLAMA_VULKAN": "1"}
    with subprocess.Popen(
        [*alone, *WHERRY, "serve"], env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as server:
        # That setting's warning is the last.
        lines = list(takewhile(lambda line: "OLLAMA_VULKAN" not in line, server.stderr))
        server.kill()
    assert "is listening" in lines[0]
    assert any("set WHERRY_API_KEY" in line for line in lines) == warns
