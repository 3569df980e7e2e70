import asyncio
import gc
import math
import threading

import pytest

import wherry

from support.checkpoints import random_checkpoint
from support.ggufs import scripted_llama
from support.requests import ENDLESS
from support.server import wait_until

GREEDY = {"temperature": 0, "num_predict": 10}


@pytest.fixture(scope="module")
def model(smol_gguf):
    with wherry.load(smol_gguf) as loaded:
        yield loaded


def test_generate_and_chat_agree(model):
    question = "What is the capital of France?"
    stream = model.generate(question, options=GREEDY)
    pieces, reply = list(stream), stream.result()
    assert "Paris" in "".join(pieces) == reply.text
    assert len(pieces) == reply.output_tokens - (reply.done_reason == "stop")
    again = model.chat(
        [{"role": "user", "content": question}], options=GREEDY | {"odd": 1}
    ).result()
    assert (again.text, again.cached_tokens) == (reply.text, reply.prompt_tokens - 1)
    assert "odd" in again.warnings[0]


def test_streams_started_together_give_what_each_gives_alone(model):
    prompts = ["Count to five.", "Name a tree.", "Say hello."]
    together = [model.generate(prompt, options=GREEDY) for prompt in prompts]
    assert [s.result().text for s in together] == [
        model.generate(p, options=GREEDY).result().text for p in prompts
    ]


def test_a_bad_request_raises_where_it_is_made(model):
    with pytest.raises(wherry.WherryError, match="schema"):
        model.generate("x", format={"type": "nonsense"})
    with pytest.raises(wherry.WherryError, match="does not support embeddings"):
        model.embed(["x"])


def test_cancel_and_close(one_at_a_time):
    model = wherry.load(str(one_at_a_time))
    model.generate("x", **ENDLESS).cancel()
    model.generate("dropped", **ENDLESS)
    assert model.generate("x", options=GREEDY).result().text == "a" * 10
    running = model.generate("x", **ENDLESS)
    model.close()
    for late in (running.result, lambda: model.generate("x")):
        with pytest.raises(wherry.WherryError, match="closed"):
            late()


def test_a_folder_is_converted_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MODELS", str(tmp_path / "store"))
    random_checkpoint(tmp_path / "boat", "llama")
    blobs = []
    for _ in range(2):
        with wherry.load(tmp_path / "boat") as model:
            assert model.generate("x", options={"num_predict": 1}).result().output_tokens == 1
        blobs.append(
            {path: path.stat().st_mtime_ns for path in (tmp_path / "store/blobs").iterdir()}
        )
    assert blobs[0] == blobs[1] and len(blobs[0]) == 2


def test_callers_with_different_salts_share_no_cache(model):
    streams = (model.generate("Hi", options=GREEDY, cache_salt=salt) for salt in "aba")
    assert [bool(stream.result().cached_tokens) for stream in streams] == [False, False, True]


@pytest.fixture
def one_at_a_time(tmp_path, monkeypatch):
    """A model that never ends a reply, so that one which is not cancelled blocks the next."""
    monkeypatch.setenv("WHERRY_NUM_PARALLEL", "1")
    return scripted_llama(tmp_path / "m.gguf", ["a"], loops=True)


def test_asynchronous_replies_end_with_their_tasks(one_at_a_time):
    async def cancel_waiter(model):
        stream = await model.generate("x", **ENDLESS)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.result(), 0.05)
        return stream

    async def cancel_start(model):
        starting = asyncio.create_task(model.generate("x", **ENDLESS))
        await asyncio.sleep(0)
        starting.cancel()

    async def cancel_stream(model):
        running = await model.generate("x", **ENDLESS)
        assert await anext(running) == "a"
        waiter = asyncio.create_task((waiting := await model.generate("x", **ENDLESS)).result())
        await asyncio.sleep(0)
        waiting.cancel(), running.cancel()
        with pytest.raises(wherry.WherryError, match="cancelled"):
            await waiter
        return [text async for text in running]

    async def drop(model):
        await model.generate("x", **ENDLESS)

    async def run():
        async with await wherry.load_async(one_at_a_time) as model:
            for end in (cancel_waiter, cancel_start, cancel_stream, drop):
                _kept = await end(model)
                assert (await (await model.generate("x", options=GREEDY)).result()).text == "a" * 10
        with pytest.raises(wherry.WherryError, match="closed"):
            await model.generate("x")

    asyncio.run(run())


def test_a_cancelled_load_leaves_no_model_behind(one_at_a_time):
    async def run():
        loading = asyncio.create_task(wherry.load_async(one_at_a_time))
        await asyncio.sleep(0.01)
        assert loading.cancel()

    before = set(threading.enumerate())
    asyncio.run(run())
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_the_blocking_form_works_inside_a_running_loop_and_leaves_no_thread(one_at_a_time):
    async def as_in_a_notebook():
        with wherry.load(one_at_a_time) as model:
            assert "".join(stream := model.generate("x", options=GREEDY)) == "a" * 10
        assert stream.result().output_tokens == 10

    before = set(threading.enumerate())
    asyncio.run(as_in_a_notebook())
    wait_until(lambda: gc.collect() is None or set(threading.enumerate()) <= before)


def test_arguments_that_json_cannot_hold_are_refused(model):
    endless = []
    endless += [endless, endless]
    for options in ({"temperature": math.nan}, {"stop": endless}, {"seed": object()}):
        with pytest.raises(wherry.WherryError, match="cannot be JSON"):
            model.generate("x", options=options)
    assert model.generate("cut \ud83e", options=GREEDY).result().text
