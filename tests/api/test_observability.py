"""Traces, metrics, health, plans, and what /api/ps tells."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from support.requests import ENDLESS
from support.server import Server, user, wait_until

SECRET = "the ferry leaves at nine"


@pytest.fixture(scope="module")
def own(tmp_path_factory, smol_gguf):
    with Server(tmp_path_factory.mktemp("watched"), WHERRY_MAX_QUEUE="4") as server:
        server.create(smol_gguf, "smol", parameters={"temperature": 0, "num_predict": 12})
        yield server


def traced(server, path="/api/generate", headers=None, **body):
    response = server.http.post(
        path, json={"model": "smol", "stream": False} | body, headers=headers
    )
    return response, server.http.get(f"/api/traces/{response.headers['X-Request-Id']}").json()


def by_name(phases):
    return {phase["name"]: phase for phase in phases}


def check_sums(phases, total):
    assert sum(phase["duration"] for phase in phases) == pytest.approx(total, rel=0.01)
    for phase in phases:
        assert phase["duration"] >= 0
        if phase["children"]:
            check_sums(phase["children"], phase["duration"])


def test_a_cold_requests_phases_add_up_and_agree_with_its_reply(own):
    own.generate("smol", "", keep_alive=0)
    response, trace = traced(own, prompt=SECRET)
    reply, phases = response.json(), by_name(trace["phases"])
    assert trace["total_duration"] == reply["total_duration"]
    check_sums(trace["phases"], reply["total_duration"])
    # The client's own clock is the judge of the total.
    assert 0.9 < reply["total_duration"] / 1e9 / response.elapsed.total_seconds() <= 1
    assert {"load", "template", "tokenize", "queue", "prefill", "decode"} <= set(phases)
    assert {"read", "repack", "compile", "tokenizer"} <= set(by_name(phases["load"]["children"]))
    assert phases["prefill"]["duration"] == reply["prompt_eval_duration"]
    assert phases["prefill"]["facts"]["tokens"] == reply["prompt_eval_count"]
    assert phases["decode"]["facts"]["tokens"] == reply["eval_count"] == trace["output_tokens"]
    assert "other requests" not in by_name(phases["decode"]["children"])
    assert SECRET not in own.http.get("/api/traces").text + own.log
    line = next(line for line in own.log.splitlines() if trace["id"] in line)
    assert json.loads(line[line.index("{") :])["phases"]["decode"] == phases["decode"]["duration"]

    warm = by_name(traced(own, prompt=SECRET)[1]["phases"])
    facts, count = warm["prefill"]["facts"], reply["prompt_eval_count"]
    assert "load" not in warm and facts["cached_tokens"] == (count - 1) // 16 * 16
    assert facts["tokens"] == count - facts["cached_tokens"]


def test_requests_that_run_together_are_told_so(own):
    with ThreadPoolExecutor(3) as pool:
        asked = {"options": {"num_predict": 40}, "raw": True}
        traces = list(
            pool.map(lambda n: traced(own, prompt=f"{n}, {n + 1},", **asked)[1], range(3))
        )
    for trace in traces:
        check_sums(trace["phases"], trace["total_duration"])
        decode = by_name(trace["phases"])["decode"]
        assert "3" in decode["facts"]["batch_sizes"] and "other requests" in by_name(
            decode["children"]
        )


def test_the_prompt_and_the_kernels_are_kept_if_asked_for(own, smol_gguf):
    options = {"num_predict": 3, "draft_num_predict": 0}
    extras = {"X-Wherry-Trace": "prompt, kernels, more"}
    response, trace = traced(own, headers=extras, prompt="Count: 1 2", options=options)
    assert "'more' in X-Wherry-Trace" in response.json()["warnings"][0]
    assert "".join(text for _, text in trace["prompt"]["tokens"]) == trace["prompt"]["text"]
    decode = by_name(trace["phases"])["decode"]
    product = decode["facts"]["kernels"]["matmul_Q8_0"]
    assert product["calls"] == 2 * (30 * 7 + 1)
    # A step reads all of the file but its header and its norms.
    assert product["bytes"] == pytest.approx(2 * smol_gguf.stat().st_size, rel=0.02)
    assert product["operations"] == pytest.approx(2 * 2 * 134.5e6, rel=0.01)
    kernels = sum(use["duration"] for use in decode["facts"]["kernels"].values())
    assert kernels < by_name(decode["children"])["model"]["duration"]


def test_every_response_has_an_id_and_every_dialect_a_trace(own):
    asked = {"model": "smol", "messages": [user("Hi")], "max_tokens": 3, "stream": True}
    responses = [
        own.http.post("/v1/chat/completions", json=asked | {"n": 2}),
        own.http.post("/v1/messages", json=asked),
        own.http.post("/api/chat", json={"model": "absent"}),
        own.http.get("/nowhere"),
        own.http.get("/", headers={"Origin": "https://example.org"}),
        own.http.get("/healthz"),
    ]
    traces = [own.http.get(f"/api/traces/{r.headers['X-Request-Id']}").json() for r in responses]
    assert [trace["status"] for trace in traces] == [200, 200, 404, 404, 403, 200]
    assert [trace["output_tokens"] for trace in traces[:3]] == [6, 3, 0]
    for trace in traces:
        check_sums(trace["phases"], trace["total_duration"])
    listed = [trace["id"] for trace in own.http.get("/api/traces").json()["traces"]]
    assert listed[:3] == [trace["id"] for trace in traces[2::-1]]
    for _ in range(256):
        own.http.get("/healthz")
    statuses = [own.http.get(f"/api/traces/{traces[n]['id']}").status_code for n in (0, -1)]
    assert statuses == [200, 404]


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *s.labels.values()): s.value for s in samples}


def test_metrics_count_what_the_replies_say(own):
    own.generate("smol", "", keep_alive=0)
    before = scrape(own)
    replies = [own.generate("smol", "Name a colour.") for _ in range(2)]
    own.refusal("/api/generate", model="smol", prompt="x", format="yaml")
    after = scrape(own)

    def gained(name, *labels):
        key = (f"wherry_{name}", "smol:latest", *labels)
        return after[key] - before.get(key, 0)

    def total(field):
        return sum(reply[field] for reply in replies)

    assert gained("prefix_cache_queries_total") == total("prompt_eval_count")
    assert gained("prefix_cache_hits_total") == total("prompt_eval_cached_count") > 0
    assert gained("generated_tokens_total") == total("eval_count")
    assert gained("inter_token_latency_seconds_count") >= total("eval_count") - 4
    assert gained("time_to_first_token_seconds_count") == 2
    assert gained("loads_total") == gained("errors_total", "400") == 1
    dashboard = (Path(__file__).parents[2] / "deploy/grafana-dashboard.json").read_text()
    assert set(re.findall(r"wherry_\w+", dashboard)) <= {key[0] for key in after}


def test_a_busy_model_shows_in_ps_and_in_the_gauges(own):
    model = own.scripted("a", loops=True)
    body = {"model": model, "prompt": "x" * 100, **ENDLESS}
    with own.http.stream("POST", "/api/generate", json=body) as response:
        next(lines := response.iter_lines())
        shown, id = (
            wait_until(lambda: (m := own.loaded()[model]).get("running") and m),
            response.headers["X-Request-Id"],
        )
        assert (
            shown["pages"]["requests"][id] > 0
            and own.http.get(f"/api/traces/{id}").json()["status"] is None
        )
        assert shown["size"] == pytest.approx(
            psutil.Process(shown["pid"]).memory_info().rss, rel=0.1
        )
        assert sum(shown["memory"]["cpu"].values()) == pytest.approx(shown["size"], rel=0.1)
        assert wait_until(lambda: scrape(own)["wherry_kv_cache_usage_ratio", f"{model}:latest"])
        assert f"process {shown['pid']}," in own.cli("ps", "-v").stdout.decode()
        lines.close()
    assert wait_until(lambda: own.http.get(f"/api/traces/{id}").json()["status"]) == 499
    assert wait_until(lambda: own.loaded()[model].get("pages", {}).get("cached"))
    assert own.http.get("/readyz").is_success


def test_trace_draws_a_request_and_writes_it_for_perfetto(own, tmp_path):
    done = own.cli("trace", "smol", "Why is the \x1b[2J sky blue?", "--out", tmp_path / "t.json")
    shown = done.stdout.decode()
    assert done.returncode == 0 and '1:"<|im_start|>"' in shown and "matmul_Q8_0" in shown
    assert re.search(r"^decode is bound by .*\d+ of \d+ G", shown, re.MULTILINE)
    events = [
        e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    assert {"prefill", "decode", "paged_attention"} <= {event["name"] for event in events}
    assert all(0 <= e["ts"] <= e["ts"] + e["dur"] <= events[0]["dur"] for e in events)
    id = own.http.get("/").headers["X-Request-Id"]
    assert b"GET /: 200" in own.cli("trace", id).stdout
    assert b"no trace" in own.cli("trace", "0" * 16).stderr


def test_a_plan_foretells_the_memory_of_a_load(own, smol_gguf):
    # A load that compiles its kernels holds more, so that one is not the one that is measured.
    own.generate("smol")
    own.generate("smol", "", keep_alive=0)
    plan = own.ok("/api/plan", model="smol", num_ctx=1024)
    assert "smol" not in own.loaded() and plan["longest_context"] == 8192
    # Scoring uses all of the workspace.
    scoring = {"echo": True, "logprobs": 0, "max_tokens": 1, "options": {"num_ctx": 1024}}
    own.ok("/v1/completions", model="smol", prompt=[300] * 1010, **scoring)
    assert own.loaded()["smol"]["memory"]["cpu"]["workspace"] == plan["devices"]["cpu"]["workspace"]
    planned = sum(
        plan["devices"]["cpu"][kind] for kind in ("weights", "cache", "workspace", "runtime")
    )
    # Other versions of Python and its libraries differ by some tens of megabytes.
    assert own.loaded()["smol"]["size"] == pytest.approx(planned, rel=0.1)
    shown = own.cli("plan", smol_gguf, "--vram", "500MB", "--parallel", "4").stdout.decode()
    assert re.search(r"cuda:0 +\d+ ", shown) and "at most" in shown and "for all 4" in shown


def test_spans_reach_a_collector_and_join_the_callers_trace(tmp_path):
    spans, services = [], set()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            attributes = (a for r in body.resource_spans for a in r.resource.attributes)
            services.update(a.value.string_value for a in attributes if a.key == "service.name")
            spans.extend(
                s for r in body.resource_spans for scope in r.scope_spans for s in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}"
        env = {"OTEL_RESOURCE_ATTRIBUTES": "service.name=mine", "no_proxy": "127.0.0.1"}
        with Server(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **env) as server:
            parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            _, trace = traced(
                server, headers=parent, model=server.scripted("a", "b"), prompt=SECRET
            )
        collector.shutdown()
    assert services == {"mine"}
    joined = {span.name: span for span in spans if span.trace_id.hex() == "ab" * 16}
    root = joined["POST /api/generate"]
    assert root.parent_span_id.hex() == "cd" * 8 and joined["decode"].parent_span_id == root.span_id
    assert root.end_time_unix_nano - root.start_time_unix_nano == trace["total_duration"]
    assert joined["repack"].parent_span_id == joined["load"].span_id and SECRET not in str(spans)


def test_a_trace_is_found_by_its_responses_id_and_tells_rates_cuts_and_causes(server):
    model = server.scripted("a ", "b ", "c", keys={"context_length": 256})
    messages = [{"role": "user", "content": "Hi"}]
    for path, body in (
        ("/v1/chat/completions", {"messages": messages}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": messages, "max_tokens": 9}),
    ):
        id = server.ok(path, model=model, **body)["id"]
        trace = server.http.get(f"/api/traces/{id}").json()
        assert (trace["path"], trace["output_tokens"]) == (path, 4) and trace["tokens_per_second"]
    assert re.search(rb"first token came after .* tokens a second", server.cli("trace", id).stdout)
    cut = server.generate(model, "word " * 300, truncate=True)["prompt_truncated_count"]
    cause = server.refusal("/api/chat", 404, model="absent", messages=messages)
    failed, shortened = server.http.get("/api/traces?limit=2").json()["traces"]
    assert (failed["model"], failed["status"], failed["cause"]) == ("absent", 404, cause)
    assert shortened["truncated_tokens"] == cut and "were cut" in shortened["warnings"][0]
    assert cause.encode() in server.cli("trace", failed["id"]).stdout
    _, first, second, *_ = server.cli("trace", "--list").stdout.decode().splitlines()
    assert failed["id"] in first and cause in first and f"{cut} tokens were cut" in second
