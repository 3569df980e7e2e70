"""Sound requests, with one value or a few bytes at a time swapped for odd ones or left out."""

import json
import random
from itertools import chain

import pytest

from support.checkpoints import converted
from support.ggufs import scripted_llama
from support.mangling import ABSENT, CASES, ODD, variants
from support.registry import FileHost, Registry
from support.server import AGENT_TEMPLATE, Server, loopback_only, user

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {"temperature": 1, "top_p": 0.9, "seed": 1, "stop": ["z"], "frequency_penalty": 0.1}
OPTIONS = SAMPLING | {
    **dict.fromkeys(("num_keep", "top_k", "repeat_last_n", "draft_num_predict", "num_batch"), 4),
    **dict.fromkeys(("min_p", "typical_p", "repeat_penalty", "presence_penalty"), 0.9),
    "num_ctx": 2048,
}


def history(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        user("hi"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
    ]


BODIES = {
    "/api/generate": {
        "prompt": "hi",
        "system": "s",
        "context": [1],
        "template": "{{ .Prompt }}",
        "options": OPTIONS,
        "logprobs": True,
        "top_logprobs": 2,
        "stream": False,
    },
    "/api/chat": {"messages": history({"n": 1}), "tools": TOOLS, "think": True, "format": SCHEMA},
    "/api/embed": {"input": ["a"], "truncate": True, "dimensions": 8, "options": {"num_ctx": 64}},
    "/api/embeddings": {"prompt": "a", "keep_alive": "5m"},
    "/api/rerank": {"query": "q", "documents": ["a", {"text": "b"}], "top_n": 1, "truncate": True},
    "/v1/embeddings": {"input": ["a"], "dimensions": 8, "encoding_format": "base64"},
    "/v1/messages/count_tokens": {"messages": [user("hi")], "system": "s"},
    "/api/tokenize": {"text": "hi"},
    "/api/detokenize": {"tokens": [1, 2]},
    "/api/show": {"verbose": True},
    "/api/plan": {"num_ctx": 512, "parallel": 2, "vram": [10**9]},
    "/v1/completions": {"prompt": ["hi"], "n": 2, "logprobs": 1, "logit_bias": {"1": 1}} | SAMPLING,
    "/v1/completions?scored": {
        "prompt": [[1, 2, 3]],
        "echo": True,
        "logprobs": 2,
        "max_tokens": 2,
        "min_tokens": 1,
        "chat_template_kwargs": {"enable_thinking": False, "other": 1},
    },
    "/v1/chat/completions": {
        "messages": history('{"n": 1}'),
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "stream": True,
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", "strict": True} | FUNCTION],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "max_tokens": 5,
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            user("hi"),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"n": 1}}],
            },
            user([{"type": "tool_result", "tool_use_id": "c", "content": "1"}]),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
    },
}


MODELS = dict.fromkeys(("/api/embed", "/api/embeddings", "/v1/embeddings"), "embedder") | {
    "/api/rerank": "reranker"
}


@pytest.fixture(scope="module")
def target(tmp_path_factory, minilm_gguf, ms_marco_folder):
    folder = tmp_path_factory.mktemp("mangled")
    # No odd value is a name that would be looked for in Ollama's registry, and this makes sure.
    with Server(folder, **loopback_only(folder)) as server:
        server.scripted("a", name="m", template=AGENT_TEMPLATE, parameters={"num_predict": 5})
        server.create(minilm_gguf, name="embedder")
        server.create(converted(ms_marco_folder, folder / "reranker.gguf", "F16"), name="reranker")
        yield server


def assert_no_500(target, path, contents, method="POST"):
    """`contents` are pairs of a description and a body."""
    failures = []
    for description, content in contents:
        logged = len(target.log)
        reply = target.http.request(method, path, content=content)
        if reply.status_code == 500 or "Traceback" in target.log[logged:]:
            failures.append(f"{description}: {reply.text[-200:]}")
    assert not failures, "\n".join(failures)


def odd_values(path, body, values=ODD):
    return ((text, json.dumps(odd)) for text, odd in variants(body, path, values))


def odd_bytes(path, body):
    chance, sound = random.Random(path), json.dumps(body).encode()
    for _ in range(min(CASES // 4, 2000)):
        at = chance.randrange(len(sound))
        put = chance.choice([b"", b"\\", b'"', b"\\ud800", b"e999", b"NaN", chance.randbytes(1)])
        content = sound[:at] + put + sound[at + chance.choice([0, 1, 5, len(sound)]) :]
        yield content, content


@pytest.mark.parametrize("path", BODIES)
def test_no_request_gives_a_500(target, path):
    body = {"model": MODELS.get(path, "m")} | BODIES[path]
    assert (sound := target.post(path, **body)).status_code == 200, sound.text
    assert_no_500(target, path, chain(odd_values(path, body), odd_bytes(path, body)))


def test_no_change_to_the_store_gives_a_500_or_a_model_that_does(target, tmp_path):
    weights = {"m.gguf": target.upload(scripted_llama(tmp_path / "m.gguf", ["a"]))}
    parts = {
        **dict.fromkeys(("system", "requires"), "1"),
        "template": "{{ .Prompt }}",
        "license": ["l"],
        "parameters": {"stop": ["z"], "num_predict": 2},
        "messages": [user("hi")],
        "renderer": "qwen3-coder",
        "parser": "qwen3-coder",
    }
    files = {"model": "made", "files": weights, "quantize": "f16", "draft_files": weights}
    for body in (files | {"stream": False}, {"model": "made", "from": "m", **parts}):
        assert target.post("/api/create", **body).status_code == 200
        for case in odd_values("create", body):
            assert_no_500(target, "/api/create", [case])
            for path in ("/api/show", "/api/generate"):
                use = json.dumps({"model": "made", "prompt": "x", "options": {"num_predict": 1}})
                assert_no_500(target, path, [(case[0], use)])
    with FileHost() as host, Registry(host) as registry:
        name = registry.publish("m", {"model": b"weights"})
        transfer = {"model": name, "insecure": True, "stream": False}
        # Those would send the request to a port that speaks no TLS.
        values = [v for v in ODD if v not in (None, ABSENT)]
        for method, path, body in (
            ("POST", "/api/pull", transfer),
            ("POST", "/api/push", transfer),
            ("POST", "/api/copy", {"source": "m", "destination": "copy"}),
            ("DELETE", "/api/delete", {"model": "copy"}),
        ):
            assert_no_500(target, path, odd_values(path, body, values), method)
    assert not (target.folder / "refused").exists()
