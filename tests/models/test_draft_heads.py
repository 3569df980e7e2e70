from dataclasses import replace

import numpy as np
import pytest

from wherry.backends.reference import ReferenceBackend
from wherry.models import build_draft_head
from wherry.protocol.step import Chunk, PageTable, Step
from wherry.runner.model_files import ModelFiles
from wherry.weights.derived import constant
from wherry.weights.gguf_file import open_gguf
from wherry.weights.metadata import Metadata

from support.checkpoints import converted
from support.draft_heads import check_drafts_against_transformers, checkpoint_with_head, proposing
from support.stepping import cpu_outputs, engine_config, graph_of
from support.traffic import Follower


@pytest.mark.parametrize("family", ["qwen35moe", "deepseek-v3"])
def test_drafts_are_those_of_transformers_layer(family, tmp_path):
    check_drafts_against_transformers(tmp_path, family)


@pytest.mark.parametrize("echoes", [True, False])
def test_a_good_head_is_used_and_a_bad_one_rests(echoes, tmp_path):
    checkpoint_with_head(tmp_path, "qwen35moe", echoes)
    path, script = converted(tmp_path, tmp_path / "model.gguf"), list(range(20))
    graph = graph_of(path)
    for _ in range(60):
        # No token comes twice, so no draft comes from the text itself.
        row = cpu_outputs(graph, script)[-1]
        script.append(next(n for n in np.argsort(-row).tolist() if n not in script))
    engine, _, loaded = proposing(path)
    engine.scheduler.add(sequence := Follower(script, 20, drafts=3))
    while engine.has_work:
        engine.step()
    loaded.close()
    wanted, events = cpu_outputs(graph, script), sequence.events()
    assert all(np.array_equal(row, wanted[n - 1]) for n, row in sequence.outputs.items())
    assert events["accepted"] > 15 if echoes else events["accepted"] + events["rejected"] < 20


def test_it_is_on_by_default_and_changes_no_reply(server, tmp_path):
    checkpoint_with_head(tmp_path, "glm-4.7-flash", echoes=True)
    model = server.create(converted(tmp_path, tmp_path / "model.gguf"))
    drafted, plain = (
        server.generate(model, "Two", raw=True, options={"seed": 1, "num_predict": 60} | own)
        for own in ({}, {"draft_num_predict": 0})
    )
    assert drafted["response"] == plain["response"] and "draft_count" not in plain
    assert ModelFiles.of("", [tmp_path / "model.gguf"]).open(engine_config()).draft


def test_ollamas_first_files_hold_the_same_head(tmp_path):
    checkpoint_with_head(tmp_path, "qwen35moe")
    file, early = open_gguf(converted(tmp_path, tmp_path / "model.gguf")), {}
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    for name, weight in file.weights.items():
        own = name.removeprefix("blk.4.").removesuffix(".weight")
        if not name.startswith("blk.4."):
            early[name] = weight
        elif own.endswith("_exps"):
            for n, floats in enumerate(weight.floats()):
                early[f"mtp.layers.0.mlp.experts.{n}.{own[4:-5]}_proj.weight"] = constant(
                    "", floats
                )
        else:
            old = names.get(own[6:], "norm") if "nextn" in own else f"layers.0.{own}"
            early[f"mtp.{old}.weight"] = constant(name, weight.floats() - own.endswith("norm"))
    keys = {k: v for k, v in file.metadata.values.items() if "nextn" not in k}
    metadata = Metadata(keys | {"qwen35moe.block_count": 4}, "")
    rows, found = np.random.default_rng(0).normal(size=(5, 192)).astype(np.float32), []
    for each in file, replace(file, weights=early, metadata=metadata):
        backend = ReferenceBackend(build_draft_head(each))
        backend.submit(Step([Chunk([0] * 5, 0, [PageTable(0, [0])], 5, embeddings=[(0, rows)])]))
        found.append(backend.collect())
    np.testing.assert_allclose(*found, atol=1e-4)
