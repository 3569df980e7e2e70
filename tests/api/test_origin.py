import asyncio
import os
import shutil
import socket
import subprocess
from itertools import takewhile

import httpx
import pytest
from starlette.responses import PlainTextResponse

from wherry.api.origin import OriginCheck

from support.server import WHERRY, Server


def test_origins_and_hosts(tmp_path):
    origins = (
        "https://*.crew.example, chrome-extension://*,HTTPS://Slash.example:443/, bare.example,"
    )
    with Server(tmp_path, OLLAMA_ORIGINS=origins) as server:

        def status(**headers):
            return server.http.get("/api/tags", headers=headers).status_code

        for origin in ("https://a.crew.example", "chrome-extension://abc", "http://[::1]:3000"):
            assert status(origin=origin) == 200
        for origin in ("null", "https://crew.example.net", "http://localhost.example", "http://["):
            assert status(origin=origin) == 403
        assert (status(host="box.local:1"), status(host="box.example")) == (200, 403)
        asking = {"origin": "app://x", "access-control-request-headers": "x-api-key"}
        asking["access-control-request-method"] = "POST"
        allowed = server.http.options("/v1/messages", headers=asking).headers
        assert allowed["access-control-allow-headers"] == "x-api-key"
        assert "WHERRY_API_KEY" not in server.log
        for own in (f"{socket.gethostname()}:1", "box.local:1", "10.0.0.7:1"):
            assert status(host=own, origin=f"http://{own}") == 200
            for other in (f"http://{own}2", f"https://{own}", "http://other.local:1"):
                assert status(host=own, origin=other) == 403
        assert status(origin="https://slash.example") == status(origin="http://bare.example") == 200


def test_on_a_wide_address_a_strangers_name_for_the_server_is_still_a_stranger():
    guard = OriginCheck(PlainTextResponse("ok"), [], "gpu.example", checks_host=False)

    async def status(name):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(guard)) as client:
            return (
                await client.post(f"http://{name}", headers={"origin": f"http://{name}"})
            ).status_code

    names = ("gpu.example:1", "10.0.0.7:1", "rebound.example:1")
    assert [asyncio.run(status(name)) for name in names] == [200, 200, 403]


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
