import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama
import pytest

from support.checkpoints import random_checkpoint
from support.loras import random_lora
from support.registry import FileHost, Registry
from support.server import Server

PROMPT = "The ferryman kept two boats at the foot of the stairs, and charged three pence."
LORAS = [{"r": 16}, {"r": 5, "target_modules": ["embed_tokens", "lm_head", "v_proj"]}, {"r": 16}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = random_checkpoint(folder / "base", "llama", intermediate_size=1100)
    with Server(folder / "server") as server:
        texts = {"base": "FROM ./base"}
        for n, settings in enumerate(LORAS):
            random_lora(model, folder / f"lora {n}", n, **settings)
            texts[f"tuned{n}"] = f"FROM base:latest\nADAPTER ./lora {n}"
        for name, text in texts.items():
            (folder / "Modelfile").write_text(text)
            done = server.cli("create", name, cwd=folder)
            assert not done.returncode, done.stderr
        yield server, list(texts), folder


def scores(server, model, salt, prompt=PROMPT):
    options = {"temperature": 0, "num_predict": 30}
    reply = server.generate(
        model, prompt, raw=True, logprobs=True, options=options, cache_salt=salt
    )
    return reply["logprobs"], reply["prompt_eval_cached_count"]


def test_adapters_share_a_runner_and_a_batch_but_no_cache(served):
    server, names, _ = served
    alone = [scores(server, name, "alone") for name in names]
    assert [cached for _, cached in alone] == [0] * 4
    assert len({str(logprobs) for logprobs, _ in alone}) == 4
    assert scores(server, names[1], "alone") == (alone[1][0], len(PROMPT) - PROMPT.count("th") - 1)
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda n: scores(server, names[n // 3], str(n)), range(12)))
    assert together == [each for each in alone for _ in range(3)]
    assert set(server.loaded()) >= set(names) and server.log.count("loaded ") == 1


def test_a_pulled_model_has_its_adapter(served):
    server, _, _ = served
    shown = server.ok("/api/show", model="tuned0")["modelfile"]
    paths = dict(
        zip(("model", "adapter"), re.findall("(?m)^(?:FROM|ADAPTER) (.*)", shown), strict=True)
    )
    with FileHost() as files, Registry(files) as registry:
        name = registry.publish("tuned", {kind: Path(p).read_bytes() for kind, p in paths.items()})
        server.ok("/api/pull", model=name, insecure=True, stream=False)
    assert scores(server, name, "pulled") == scores(server, "tuned0", "made")


def test_ollamas_client_and_a_shown_modelfile_make_the_same_model(served):
    server, _, folder = served
    client, files = ollama.Client(server.url), (folder / "lora 0").glob("adapter_*")
    client.create("again", from_="base", adapters={f.name: client.create_blob(f) for f in files})
    (folder / "Modelfile").write_text(server.ok("/api/show", model="tuned0")["modelfile"])
    assert not server.cli("create", "shown", cwd=folder).returncode
    wanted = scores(server, "tuned0", "a")
    assert scores(server, "again", "b") == scores(server, "shown", "c") == wanted
    (folder / "Modelfile").write_text("FROM tuned0\nADAPTER ./lora 1")
    assert b"several adapters" in server.cli("create", "both", cwd=folder).stderr
