import json
import math
from xml.etree import ElementTree

import pytest
import random_model

import wherry
from wherry.cli.bench.measure import summarize
from wherry.cli.bench.servers import Timing
from wherry.weights.recipes import RECIPES

from support.server import free_port


def test_the_figures_of_known_timings():
    timings = [
        Timing(0, [1, 2, 3], 3, 10, 3),
        Timing(0, [3, 3.5, 4, 8], 8, 20, 4),
        Timing(0, [], 2, 6, 1),
    ]
    assert summarize(timings) == {
        "first_token_s": 2,
        "gap_p50_s": 1,
        "gap_p99_s": 4,
        "prompt_tokens_per_s": 12,
        "decode_tokens_per_s": pytest.approx(0.8),
        "total_tokens_per_s": 1,
        "wall_s": 8,
    }


def test_two_dialects_side_by_side(server, tmp_path):
    model = server.scripted("a", "<b>", loops=True)
    urls = ["--url", server.url, "--url", f"{server.url}/v1#{model}"]
    flags = ["--parallel", "3", "--tokens", "9", "--rounds", "2", "--long-prompt", "300"]
    done = server.cli(
        "bench", model, *urls, *flags, "--json", "out.json", "--chart", "out.svg", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert b"GAP P99" in done.stdout and b"of this machine's" in done.stdout
    ours, theirs = json.loads((tmp_path / "out.json").read_text())["servers"]
    assert (ours["label"].split()[0], theirs["label"].split()[0]) == ("wherry", "openai")
    for result in (ours, theirs):
        assert [
            round(x["total_tokens_per_s"] * x["wall_s"] / 9) >= x["parallel"]
            for x in result["loads"]
        ] == [True] * 2
        assert result["beside_long_prompt"]["long_prompt_s"] > 0
    assert all(rate > 0 for rate in ours["limits"].values()) and "limits" not in theirs
    bars = ElementTree.parse(tmp_path / "out.svg").findall("{*}rect[@x]")
    assert len(bars) == 3 * 2 * 2


def test_mistakes_are_named_before_any_timing(server):
    for flags, clue in (
        (["--parallel", "1,x"], b"--parallel"),
        (["--json", "/absent/out.json"], b"cannot be written"),
        (["--url", f"127.0.0.1:{free_port()}"], b"no server answers"),
        (["--url", server.url], b"not found"),
    ):
        done = server.cli("bench", "absent", *flags)
        assert done.returncode == 1 and clue in done.stderr


def test_random_models_have_their_originals_sizes_and_run(tmp_path):
    for name, parameters in (("llama3.1-8b", 8_030_261_248), ("qwen3-8b", 8_190_735_360)):
        shape = random_model.SHAPES[name]
        weights = random_model.random_file(shape, RECIPES["Q4_K_M"]).weights.values()
        assert sum(math.prod(weight.shape) for weight in weights) == parameters
        small = shape | {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
        small |= {"vocab_size": 600, "num_attention_heads": 2, "num_key_value_heads": 1}
        random_model.write_model(tmp_path / name, small, RECIPES["Q4_K_M"])
        with wherry.load(tmp_path / name) as model:
            assert (
                model.generate("x", options={"num_predict": 3, "seed": 1}).result().output_tokens
                == 3
            )
