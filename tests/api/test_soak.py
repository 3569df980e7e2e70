import base64
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from support.checkpoints import random_checkpoint
from support.loras import random_lora
from support.requests import abandoned, pids
from support.server import Server, wait_until
from support.towers import picture, saved, seeing_checkpoint

CLIENTS = 256
REQUESTS = int(os.environ.get("SOAK_REQUESTS", 1000))


@pytest.mark.posix
@pytest.mark.slow
def test_a_crowd_that_cancels_at_random_loses_no_reply_and_leaks_nothing(own_server):
    server, model = own_server, own_server.scripted("a", loops=True)
    # The cache then stays as small as the other memory's noise.
    prompts = [f"{number} " * (1 + number % 9) for number in range(100)]

    def ask(seed):
        chance = random.Random(seed)
        prompt, count = chance.choice(prompts), chance.randint(1, 8)
        if chance.random() < 0.25:
            is_streamed = chance.random() < 0.5
            with abandoned(server, model, is_streamed, prompt) as connection:
                if is_streamed and chance.random() < 0.5:
                    assert connection.recv(100).startswith(b"HTTP/1.1 200")
            return
        body = {"model": model, "prompt": prompt, "options": {"num_predict": count}}
        # A pool that threads share can close a socket that another of them is reading.
        with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as client:
            client.request("POST", "/api/generate", json.dumps(body | {"stream": False}))
            assert json.load(client.getresponse())["response"] == "a" * count

    def is_idle():
        (loaded,) = server.loaded().values()
        held = loaded["pages"]["requests"] or loaded["pages"]["shared"]
        return not (loaded["running"] or loaded["waiting"] or held)

    def open_descriptors():
        return sum(process.num_fds() for process in processes)

    def after(seeds):
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, seeds))
        wait_until(is_idle)
        wait_until(lambda: open_descriptors() <= descriptors)
        return sum(process.memory_info().rss for process in processes)

    server.generate(model, options={"num_predict": 1})
    processes = [psutil.Process(pid) for pid in (server.process.pid, *pids(server))]
    descriptors = open_descriptors()
    warm = after(range(-2 * CLIENTS, 0))
    assert after(range(REQUESTS)) < warm + 20e6
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_pictures_adapters_scores_and_models_that_evict_each_other(tmp_path, minilm_gguf):
    """Every reply is the one that it would be alone."""
    base = random_checkpoint(tmp_path / "base", "llama")
    seeing_checkpoint(tmp_path / "seeing", "qwen3-vl")
    texts = {"base": "FROM ./base", "seeing": "FROM ./seeing", "embedder": f"FROM {minilm_gguf}"}
    for n in range(2):
        random_lora(base, tmp_path / f"lora{n}", n)
        texts[f"tuned{n}"] = f"FROM base:latest\nADAPTER ./lora{n}"
    pictures = [base64.b64encode(saved(picture(70, 50, n))).decode() for n in range(3)]

    def job(number):
        model, text = list(texts)[number % len(texts)], f"{number} boats, " * (1 + number % 9)
        if model == "embedder":
            return server.ok("/api/embed", model=model, input=[text] * 3)["embeddings"]
        if model == "base":
            scoring = {"echo": True, "logprobs": 1, "max_tokens": 0}
            return server.ok("/v1/completions", model=model, prompt=text, **scoring)["choices"]
        images = pictures[number % 3 :] if model == "seeing" else []
        options = {"seed": number, "num_predict": 12}
        return server.generate(model, text, images=images, options=options, logprobs=True)[
            "logprobs"
        ]

    def ask(seed):
        chance = random.Random(seed)
        if chance.random() < 0.15:
            with abandoned(server, chance.choice(["base", "tuned0", "seeing"]), True, "a"):
                return
        assert job(number := chance.randrange(len(alone))) == alone[number]

    # It holds two of the three sets of weights.
    with Server(tmp_path / "server", WHERRY_MEMORY="480MB") as server:
        for name, text in texts.items():
            (tmp_path / "Modelfile").write_text(text)
            assert not server.cli("create", name, cwd=tmp_path).returncode
        alone = dict(sorted((n, job(n)) for n in sorted(range(15), key=lambda n: n % len(texts))))
        with ThreadPoolExecutor(24) as pool:
            list(pool.map(ask, range(REQUESTS // 16)))
        wait_until(lambda: not any(m["running"] or m["waiting"] for m in server.loaded().values()))
        assert "unloaded" in server.log and "Traceback" not in server.log
