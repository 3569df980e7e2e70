import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from secrets import token_hex

import psutil
import pytest

from wherry.service.reply import MAX_UNREAD_DELTAS

from support.rays import ON_LOOPBACK, Nodes, kill_tree, ray_environment, server_on_own_ray
from support.replicas import a_stream_on_each, ask, replica_of, replicas
from support.requests import ENDLESS, abandoned
from support.server import WHERRY, Server, is_gone, user, wait_until

pytestmark = pytest.mark.ray
GREEDY = {"temperature": 0, "num_predict": 12}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with server_on_own_ray(tmp_path_factory.mktemp("cluster"), OLLAMA_NUM_PARALLEL="3") as server:
        yield server
    assert "Traceback" not in server.log


def test_conversations_stay_on_their_replicas_and_answer_as_one_server_does(
    cluster, server, smol, smol_gguf
):
    model = cluster.create(smol_gguf, parameters=GREEDY)
    histories, homes, last_prompts = {"Rome": [], "owls": []}, {}, {}
    for topic in ("Rome", "owls", "owls", "Rome", "Rome", "owls"):
        history = histories[topic]
        history.append(user(f"Tell me fact {len(history)} about {topic}."))
        response = cluster.post(
            "/api/chat", model=model, messages=history, stream=False, user=topic
        )
        reply, replica = response.json(), replica_of(cluster, response)
        assert homes.setdefault(topic, replica) == replica
        assert reply["prompt_eval_cached_count"] >= last_prompts.get(topic, 0)
        assert reply["message"] == server.chat(smol, history)["message"]
        last_prompts[topic] = reply["prompt_eval_count"]
        history.append(reply["message"])
    assert set(homes.values()) == {0, 1}


def test_a_conversation_kept_as_tokens_stays_too(cluster):
    model, context, homes = cluster.scripted("a"), [], set()
    for _ in range(3):
        body = {"model": model, "prompt": "more", "context": context, "stream": False}
        response = cluster.post("/api/generate", **body)
        context = response.json()["context"]
        homes.add(replica_of(cluster, response))
    assert context and len(homes) == 1


def test_a_load_an_unload_and_the_servers_settings_reach_every_replica(cluster):
    model = cluster.scripted("a", loops=True)
    cluster.ok("/api/generate", model=model, keep_alive=-1)
    assert cluster.loaded()[model]["size"] > max(
        r["size"] for r in replicas(cluster, model).values()
    )
    assert cluster.loaded()[model]["expires_at"] > "2300"
    assert b"replica 1 on" in cluster.cli("ps", "-v").stdout
    assert f'wherry_loads_total{{model="{model}:latest"}} 2.0' in cluster.http.get("/metrics").text

    def counts():
        return [(r["running"], r["waiting"]) for r in replicas(cluster, model).values()]

    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(abandoned(cluster, model, stream=False))
        wait_until(lambda: counts() == [(3, 1), (3, 1)])
    wait_until(lambda: counts() == [(0, 0), (0, 0)])
    cluster.ok("/api/generate", model=model, keep_alive=0)
    wait_until(lambda: model not in cluster.loaded())


def test_a_crowd_gets_every_reply_and_a_bad_request_its_error(cluster):
    model = cluster.scripted("a", loops=True)
    with ThreadPoolExecutor(32) as pool:
        used = pool.map(lambda number: ask(cluster, model, str(number)), range(100))
        error = cluster.refusal("/api/detokenize", model=model, tokens=[10**8])
        assert "100000000" in error and set(used) == {0, 1}


def test_a_replica_waits_for_a_reader_that_has_fallen_behind(cluster):
    # The connection's buffers hold no more than a few hundred such tokens.
    model = cluster.scripted("a" * 50_000, loops=True)
    body = {"model": model, "prompt": "x"} | ENDLESS
    with cluster.http.stream("POST", "/api/generate", json=body) as response:
        lines = response.iter_lines()
        for read in (100, 1100):
            assert len(list(islice(lines, min(read, 1000)))) == min(read, 1000)
            state = wait_until(lambda: (m := cluster.loaded()[model]).get("running") == 0 and m)
            assert state["output_tokens"] - read < MAX_UNREAD_DELTAS + 700


def test_new_requests_pass_a_silent_replica_by(cluster):
    model = cluster.scripted("a", loops=True)
    cluster.ok("/api/generate", model=model)
    silent = psutil.Process(replicas(cluster, model)[0]["pid"]).parent()
    silent.suspend()
    try:
        time.sleep(8)
        assert {ask(cluster, model, token_hex(4)) for _ in range(4)} == {1}
    finally:
        silent.resume()
    wait_until(lambda: ask(cluster, model, token_hex(4)) == 0)
    assert "it was silent" not in cluster.log


def test_killing_a_replica_costs_only_its_open_requests(cluster):
    model = cluster.scripted("a", loops=True)
    with a_stream_on_each(cluster, model) as streams:
        runner = psutil.Process(replicas(cluster, model)[0]["pid"])
        runner.parent().kill()
        assert 1 in [ask(cluster, model, prompt) for prompt in "yz12"]
        assert "replica 0 was lost" in list(streams[0])[-1]["error"]
        # More than it can have sent by now.
        count = replicas(cluster, model, [1])[1]["output_tokens"] + 100
        assert [part["response"] for part in islice(streams[1], count)] == ["a"] * count
    wait_until(lambda: is_gone(runner))
    wait_until(lambda: ask(cluster, model, token_hex(4)) == 0)


@pytest.mark.parametrize("signal", ["kill", "terminate"])
def test_its_own_ray_ends_with_the_server(tmp_path, signal):
    with server_on_own_ray(tmp_path) as server:
        ask(server, server.scripted("a", loops=True))
        processes = psutil.Process(server.process.pid).children(recursive=True)
        # After a kill, Ray's two agents wait a minute for their head.
        agents = {p for p in processes if signal == "kill" and "Agent" in p.cmdline()[0]}
        getattr(server.process, signal)()
        assert len(processes) > 5 and wait_until(lambda: all(map(is_gone, {*processes} - agents)))
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                agent.kill()


def test_nodes_get_their_weights_from_the_server_and_may_die(tmp_path, smol_gguf):
    with ExitStack() as stack:
        env = stack.enter_context(ray_environment()) | ON_LOOPBACK
        stack.callback((nodes := Nodes(env)).close)
        nodes.add(tmp_path / "head")
        other = nodes.add(tmp_path / "other")
        server = Server(tmp_path / "server", WHERRY, ("--ray", nodes.address), **env)
        stack.enter_context(server)

        def copied(node):
            return sum(path.stat().st_size for path in tmp_path.glob(f"{node}/**/blobs/*"))

        smol = server.create(smol_gguf, parameters=GREEDY)
        server.ok("/api/generate", model=smol)
        assert copied("head") == copied("other") == server.stored()[smol]["size"]
        assert "Paris" in server.chat(smol, [user("The capital of France?")])["message"]["content"]
        server.cli("rm", smol)
        wait_until(lambda: copied("head") == copied("other") == 0)

        model = server.scripted("a", loops=True)
        with a_stream_on_each(server, model) as streams:
            runners = {number: entry["pid"] for number, entry in replicas(server, model).items()}
            (lost,) = (n for n, pid in runners.items() if other in psutil.Process(pid).parents())
            kill_tree(other)
            assert "was lost" in list(streams[lost])[-1]["error"]
        assert {ask(server, model, prompt) for prompt in "yz12"} == {1 - lost}
        nodes.add(tmp_path / "new")
        wait_until(lambda: ask(server, model, token_hex(4)) == lost)

        runner = psutil.Process(runners[1 - lost])
        processes = [runner, runner.parent()]
        server.process.kill()
        wait_until(lambda: all(map(is_gone, processes)))
