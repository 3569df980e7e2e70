"""The newer families under batching, the prefix cache, preemption and speculation."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from wherry.backends.cpu.processor import host_isas
from wherry.backends.reference import ReferenceBackend
from wherry.engine.scheduler import Scheduler
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.models import build_graph
from wherry.protocol.step import Capacity
from wherry.weights.derived import constant
from wherry.weights.formats import MXFP4, PAIRED_MXFP4
from wherry.weights.gguf_file import open_gguf
from wherry.weights.tensor import Weight

from support.checkpoints import converted, random_checkpoint
from support.families import FAMILIES
from support.ggufs import decoded, random_rows
from support.server import user
from support.stepping import agree, all_outputs, cpu_backend, cpu_outputs, graph_of, roomy_capacity
from support.traffic import Follower, engine_on, related_scripts, traffic


def file_of(family, folder, recipe="Q8_0"):
    model_type, settings = FAMILIES[family]
    random_checkpoint(folder, model_type, **settings)
    return converted(folder, folder / "model.gguf", recipe)


@pytest.mark.parametrize(
    "family",
    [
        "qwen35moe",
        "gemma4",
        "gemma4, experts",
        "gpt-oss",
        "deepseek-v3",
        "nemotron-h, experts",
        "lfm2",
    ],
)
def test_logits_are_bit_identical_however_they_are_reached(family, tmp_path):
    graph, seen = graph_of(file_of(family, tmp_path)), Counter()
    scripts = related_scripts(random.Random(5), 8, 300)
    alone = {tuple(script): cpu_outputs(graph, script, 1, threads=1) for script in scripts}
    for threads, step_tokens, room in ((1, 128, 9), (2, 23, 1.6), (9, 64, 1.3)):
        least = sum(g.most_pages(300, step_tokens) * g.page_bytes for g in graph.cache_groups)
        capacity = Capacity(step_tokens, 16, 8, 300, int(least * room))
        backend = cpu_backend(graph, capacity, threads)
        engine = engine_on(backend, Scheduler.for_graph(graph, capacity))
        for sequence in traffic(engine, random.Random(threads), scripts):
            seen += sequence.events()
            for length, row in sequence.outputs.items():
                assert np.array_equal(row, alone[tuple(sequence.script)][length - 1])
        backend.close()
    assert seen["hits"] and seen["accepted"] and seen["rejected"]


@pytest.mark.parametrize("isa", host_isas().values(), ids=host_isas())
@pytest.mark.parametrize("family", ["qwen35moe", "deepseek-v3", "nemotron-h"])
def test_experts_and_recurrences_on_every_instruction_set(family, isa, tmp_path):
    graph, tokens = graph_of(file_of(family, tmp_path, "F16")), list(range(90))
    wanted = all_outputs(ReferenceBackend(graph), graph, tokens)
    assert agree(cpu_outputs(graph, tokens, 37, isa=isa), wanted, 2e-3, (graph, tokens))


def test_a_recurrent_draft_forgets_its_wrong_drafts(tmp_path):
    graph = graph_of(file_of("qwen35", tmp_path))
    capacity, script = roomy_capacity(graph), list(range(20))
    while len(script) < 90:
        own = int(cpu_outputs(graph, script)[-1].argmax())
        script.append(own if len(script) % 9 else (own + 1) % 260)
    large, small = cpu_backend(graph, capacity, 1), cpu_backend(graph, capacity, 1)
    drafter = DraftModelProposer(small, graph, capacity, 260, clock=lambda: 0)
    engine = engine_on(large, Scheduler.for_graph(graph, capacity), 100, proposers=[drafter])
    engine.scheduler.add(sequence := Follower(script, 20, drafts=4))
    while engine.has_work:
        engine.step()
    large.close(), small.close()
    # The draft is the model itself, so it is wrong only where the script is.
    assert sequence.events()["accepted"] > 35 and 0 < sequence.events()["rejected"] <= 9


def test_a_hybrids_later_turns_compute_only_what_is_new(server, tmp_path):
    # As Qwen's does, it opens a reply in a way that it leaves out of the history.
    template = (
        "{{ range .Messages }}{{ .Role }}: {{ .Content }}<|endoftext|>{{ end }}"
        "assistant: <think></think>"
    )
    model = server.create(
        file_of("qwen35", tmp_path), template=template, parameters={"num_predict": 4}
    )
    system = {"role": "system", "content": "Be brief. " * 20}
    # So small a model can answer its first request before its cache has been granted any room.
    server.chat(model, [user("y" * 400)])
    for extra in range(0, 16, 3):
        first = [system, user(f"{extra}" + "x" * (100 + extra))]
        one = server.chat(model, first)
        two = server.chat(model, [*first, {"role": "assistant", "content": "Yes."}, user("Go on.")])
        assert two["prompt_eval_cached_count"] > one["prompt_eval_count"] - 26 - 16
        assert one["prompt_eval_cached_count"] >= (192 if extra else 0)


def test_ollamas_first_files_of_gpt_oss_fuse_and_pair_what_later_ones_do_not(tmp_path):
    file, chance = open_gguf(file_of("gpt-oss", tmp_path, "F32")), np.random.default_rng(0)
    usual, early = dict(file.weights), dict(file.weights)
    for block in ("blk.0", "blk.1"):
        stored = random_rows(chance, MXFP4.type_id, 6 * 192, 96)
        both = decoded(stored, MXFP4.type_id).reshape(6, 96, 2, 96)
        codes = stored.reshape(-1, 17)
        in_order = np.hstack([codes[:, 1:] & 15, codes[:, 1:] >> 4])
        paired = np.hstack([codes[:, :1], in_order[:, ::2] | in_order[:, 1::2] << 4])
        name = f"{block}.ffn_gate_up_exps"
        early[f"{name}.weight"] = Weight(name, PAIRED_MXFP4, (6, 192, 96), paired.tobytes())
        biases = [early.pop(f"{block}.ffn_{part}_exps.bias").floats() for part in ("gate", "up")]
        early[f"{name}.bias"] = constant(name, np.stack(biases, -1).reshape(6, -1))
        for n, part in enumerate(("gate", "up")):
            usual[f"{block}.ffn_{part}_exps.weight"] = constant(name, both[:, :, n])
            del early[f"{block}.ffn_{part}_exps.weight"]
        for kind in ("weight", "bias"):
            parts = [early.pop(f"{block}.attn_{part}.{kind}").floats() for part in "qkv"]
            early[f"{block}.attn_qkv.{kind}"] = constant(block, np.concatenate(parts))
    graphs = [build_graph(replace(file, weights=weights)) for weights in (early, usual)]
    assert agree(*(all_outputs(ReferenceBackend(g), g, list(range(50))) for g in graphs), 1e-5)
