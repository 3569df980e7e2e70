"""The prefix cache under the traffic that agents make."""

from concurrent.futures import ThreadPoolExecutor

from support.ggufs import random_llama
from support.server import user


def test_interleaved_conversations_compute_their_system_prompt_once_and_then_what_is_new(
    server, tmp_path
):
    system = {"role": "system", "content": "Be brief. " * 40}
    model = server.create(random_llama(tmp_path / "m.gguf", seed=11), parameters={"num_predict": 1})
    server.generate(model, "")

    def converse(name):
        messages, replies = [system], []
        for turn in range(3):
            messages.append(user(f"{name} asks for step {turn}."))
            replies.append(server.chat(model, messages))
            messages.append({"role": "assistant", "content": "Done."})
        return [(r["prompt_eval_count"], r["prompt_eval_cached_count"]) for r in replies]

    with ThreadPoolExecutor(4) as pool:
        conversations = list(pool.map(converse, "ABCD"))
    assert sorted(turns[0][1] >= 400 for turns in conversations) == [False, True, True, True]
    for turns in conversations:
        assert all(turns[n][1] >= turns[n - 1][0] & -16 for n in (1, 2))
