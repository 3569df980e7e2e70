from support.server import Server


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
