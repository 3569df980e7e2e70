"""The same requests through HTTP and through the library, on one store."""

import asyncio
import warnings
from dataclasses import asdict

import pytest

import wherry

from support.checkpoints import converted
from support.server import AGENT_TEMPLATE, user

RAIN = {"type": "function", "function": {"name": "rain", "parameters": {"type": "object"}}}
DEEP = {"type": "object"}
for _ in range(60):
    DEEP = {"type": "object", "properties": {"a": DEEP}}
LONG = "word " * 300


@pytest.fixture(scope="module")
def opened(server):
    models = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHERRY_MODELS", server.env["OLLAMA_MODELS"])
        yield lambda name: models.get(name) or models.setdefault(name, wherry.load(name))
    for model in models.values():
        model.close()


@pytest.fixture(scope="module")
def pirate(server, smol):
    turns = [user("Who are you?"), {"role": "assistant", "content": "A pirate."}]
    return server.create(smol, system="Talk as a pirate.", messages=turns)


def entries(logprobs):
    return [(x.token, x.logprob, entries(x.top_logprobs)) for x in logprobs]


def http_entries(logprobs):
    return [(x["token"], x["logprob"], http_entries(x.get("top_logprobs", []))) for x in logprobs]


def over_http(server, route, name, arguments):
    found = server.post(f"/api/{route}", model=name, stream=False, **arguments).json()
    if "error" in found:
        return found["error"]
    message = found.get("message") or found | {"content": found["response"]}
    return {
        "text": message["content"],
        "thinking": message.get("thinking", ""),
        "calls": [
            (call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls", [])
        ],
        "end": (found["done_reason"], found["prompt_eval_count"], found["eval_count"]),
        "truncated": found.get("prompt_truncated_count", 0),
        "warnings": found.get("warnings", []),
        "logprobs": http_entries(found.get("logprobs", [])),
    }


def summary(reply):
    return {
        "text": reply.text,
        "thinking": reply.thinking,
        "calls": [(call.name, call.arguments) for call in reply.tool_calls],
        "end": (reply.done_reason, reply.prompt_tokens, reply.output_tokens),
        "truncated": reply.truncated_tokens,
        "warnings": list(reply.warnings),
        "logprobs": entries(reply.logprobs),
    }


def in_library(model, route, arguments):
    try:
        return summary(getattr(model, route)(**arguments).result())
    except wherry.WherryError as error:
        return str(error)


@pytest.mark.parametrize(
    ("route", "arguments", "clue"),
    [
        ("generate", {"prompt": "Hi", "options": {"temperature": 1, "seed": 4}}, "'length'"),
        ("generate", {"prompt": "Hi", "system": "Be brief.", "top_logprobs": 2}, "[('"),
        ("generate", {"prompt": "1, 2,", "raw": True, "options": {"stop": ["5"]}}, "'stop'"),
        ("generate", {"prompt": "Hi", "template": "Q: {{ .Prompt }} A:"}, "'length'"),
        ("generate", {"prompt": "Hi", "format": {"regex": "[0-9]{3}"}}, "'stop'"),
        ("generate", {"prompt": "Hi", "options": {"odd": 1, "top_p": 7, "num_gpu": 3}}, "no GPU"),
        ("generate", {"prompt": LONG, "options": {"num_ctx": 64}, "truncate": True}, "were cut"),
        ("generate", {"prompt": LONG, "options": {"num_ctx": 64}}, "too long"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "x"}, "raw mode"),
        ("generate", {"prompt": "Hi", "suffix": "x"}, "does not support insert"),
        ("generate", {"prompt": "Hi", "format": DEEP}, "nested more than"),
        ("generate", {"prompt": "Hi", "top_logprobs": 99}, "from 0 to 20"),
        ("generate", {"prompt": 5}, "not valid"),
        ("chat", {"messages": [user("Hi")], "logprobs": True}, "[('"),
        ("chat", {"messages": [user("Hi")], "think": True}, "does not support thinking"),
        ("chat", {"messages": [user("Hi") | {"images": ["aGk="]}]}, "does not support vision"),
        ("chat", {"messages": [user("Hi")], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_replies_and_refusals(server, opened, pirate, route, arguments, clue):
    wanted = over_http(server, route, pirate, arguments)
    assert in_library(opened(pirate), route, arguments) == wanted and clue in str(wanted)


@pytest.mark.parametrize(("limit", "clue"), [(99, "[('rain'"), (5, "broke off")])
def test_thinking_and_calls(server, opened, limit, clue):
    start = '<call>{"name": "rain", "arguments": {"city": "'
    script = "<think>", "Hm.", "</think>", start, "Oslo " * 20, '"}}</call>'
    name = server.scripted(*script, template=AGENT_TEMPLATE)
    arguments = {"messages": [user("Rain?")], "tools": [RAIN], "options": {"num_predict": limit}}
    wanted = over_http(server, "chat", name, arguments)
    assert in_library(opened(name), "chat", arguments) == wanted
    assert wanted["thinking"] == "Hm." and clue in str(wanted)


def test_the_asynchronous_form(server, opened, pirate):
    arguments = {"prompt": "Hi", "top_logprobs": 1}

    async def run():
        async with await wherry.load_async(pirate) as model:
            return summary(await (await model.generate(**arguments)).result())

    assert asyncio.run(run()) == over_http(server, "generate", pirate, arguments)


@pytest.mark.parametrize("truncate", [None, True])
def test_embeddings_follow_the_modelfile(server, opened, minilm, truncate):
    name = server.create(minilm, parameters={"num_ctx": 32})
    arguments = {"truncate": truncate, "dimensions": 9}
    wanted = server.ok("/api/embed", model=name, input=["Hi", LONG], **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert opened(name).embed(["Hi", LONG], **arguments) == wanted["embeddings"]
    assert [str(warning.message) for warning in caught] == wanted.get("warnings", [])
    assert [warning.filename for warning in caught] == [__file__] * bool(truncate)


def test_reranking(server, opened, ms_marco_folder, tmp_path):
    name = server.create(converted(ms_marco_folder, tmp_path / "ranker.gguf"))
    documents = [f"Room {n} is on floor {n // 10}." for n in range(70)] + ["Oslo is in Norway."]
    query = "Where is Oslo?"
    wanted = server.ok(
        "/api/rerank", model=name, query=query, documents=documents, top_n=3, return_documents=False
    )
    found = opened(name).rerank(query, documents, top_n=3)
    assert list(map(asdict, found)) == wanted["results"] and found[0].index == 70
    with pytest.raises(wherry.WherryError, match="query is empty"):
        opened(name).rerank("", documents)
