"""What happens at the end of the context: nothing is cut or forgotten that nobody asked for."""

import pytest

import wherry

from support.ggufs import scripted_llama
from support.server import AGENT_TEMPLATE, Server, user

SYSTEM = {"role": "system", "content": "RULES"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}


def turns(count):
    pairs = (
        [user(f"ask{n}." + "x" * 30), {"role": "assistant", "content": f"reply{n}."}]
        for n in range(count)
    )
    return [message for pair in pairs for message in pair]


def steps(count):
    return [m for n in range(count) for m in (CALL, {"role": "tool", "content": f"result{n}."})]


@pytest.fixture(scope="module")
def short(server):
    """A model that was trained for 256 tokens, and never ends its reply."""
    keys, parameters = {"context_length": 256}, {"num_predict": 4}
    return server.scripted(
        "a", "b", loops=True, keys=keys, parameters=parameters, template=AGENT_TEMPLATE
    )


@pytest.mark.parametrize(
    ("options", "context", "remedy"),
    [({}, 256, "a longer context"), ({"num_ctx": 64}, 64, "raise num_ctx")],
)
def test_a_prompt_that_does_not_fit_is_refused_unless_a_cut_is_asked_for(
    server, short, options, context, remedy
):
    asked = {"model": short, "prompt": "x" * 300, "raw": True, "options": options}
    message = server.refusal("/api/generate", **asked)
    assert all(part in message for part in ("300 tokens", f"{context} tokens", remedy, "truncate"))
    cut = server.ok("/api/generate", **asked, truncate=True, stream=False)
    assert (cut["prompt_eval_count"], cut["prompt_truncated_count"]) == (context - 4, 304 - context)
    assert "too long" in server.refusal("/api/generate", **asked | {"raw": False}, context=[1] * 9)


def test_old_turns_leave_only_a_context_that_somebody_chose(server, short):
    messages = [SYSTEM, *turns(9), user("TASK"), *steps(1)]
    for options in ({}, {"num_ctx": 100_000}):
        assert "too long" in server.refusal(
            "/api/chat", model=short, messages=messages, options=options
        )
    options = {"num_ctx": 256, "num_predict": 50}
    reply = server.chat(short, messages, options=options)
    assert reply["eval_count"] == 50 and "oldest messages" in reply["warnings"][0]
    prompt = server.render(short, messages, options=options)
    assert all(part in prompt for part in ("RULES", "ask8.", "TASK", "result0."))
    assert [f"ask{n}." in prompt for n in range(9)] == [f"reply{n}." in prompt for n in range(9)]
    server.refusal("/api/chat", model=short, messages=messages, options=options, truncate=False)


def test_an_agent_never_loses_its_task(server, short):
    asked = {"messages": [SYSTEM, *turns(2), user("TASK"), *steps(9)], "options": {"num_ctx": 200}}
    assert "too long" in server.refusal("/api/chat", model=short, **asked)
    prompt = server.render(short, **asked, truncate=True)
    assert all(part in prompt for part in ("RULES", "TASK", "result8."))
    assert "result0." not in prompt and prompt.count("<call>") == prompt.count("result")


def test_turns_go_only_if_that_leaves_room_to_answer(server, short):
    options = {"num_ctx": 200, "num_predict": 50}
    fitting = server.chat(short, [*turns(1), user("y" * 120)], options=options)
    assert fitting["prompt_truncated_count"] and fitting["eval_count"] == 50
    server.refusal("/api/chat", model=short, messages=[*turns(1), user("y" * 180)], options=options)


def test_no_turn_leaves_for_lack_of_memory(tmp_path):
    with Server(tmp_path, WHERRY_MEMORY="300MB", WHERRY_CONTEXT_LENGTH="10000000") as server:
        model = server.scripted("a", keys={"context_length": 10**7})
        server.generate(model)
        held = server.loaded()[model]["context_length"]
        messages = [user("x " * (held // 2)), {"role": "assistant", "content": "y"}, user("z")]
        assert "free some memory" in server.refusal("/api/chat", model=model, messages=messages)


def test_a_reply_ends_with_the_context_unless_a_shift_is_asked_for(server, short):
    asked = {"prompt": "x", "raw": True, "options": {"num_ctx": 64, "num_predict": 150}}
    ended = server.generate(short, **asked)
    assert (ended["eval_count"], ended["done_reason"]) == (64, "length")
    assert "end of the context" in ended["warnings"][0]
    shifted = server.generate(short, **asked, shift=True)
    assert shifted["response"] == "ab" * 75 and "forgotten" in shifted["warnings"][0]


def test_a_piped_file_that_does_not_fit_fails_and_says_what_to_do(server, short):
    done = server.cli("run", short, "Sum up.", stdin=("x" * 300).encode("utf-16"))
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"256 tokens; shorten it" in done.stderr and b"--truncate" in done.stderr
    longer = server.create(short, parameters={"num_predict": 600})
    done = server.cli("run", longer, "--truncate", "--shift", "Sum up.", stdin="x" * 300)
    assert (done.returncode, done.stdout) == (0, b"ab" * 300 + b"\n")


def test_the_library_refuses_cuts_and_shifts_as_the_server_does(tmp_path):
    path = scripted_llama(tmp_path / "m.gguf", ["a"], loops=True, context_length=64)
    options = {"num_predict": 100, "temperature": 0}
    with wherry.load(path) as model:
        for ask, given in ((model.generate, "x" * 99), (model.chat, [*turns(3), user("z")])):
            with pytest.raises(wherry.WherryError, match="too long"):
                ask(given)
            cut = ask(given, truncate=True, options=options).result()
            assert cut.truncated_tokens and cut.prompt_tokens + cut.output_tokens == 65
            assert ask(given, truncate=True, shift=True, options=options).result().text == "a" * 100
