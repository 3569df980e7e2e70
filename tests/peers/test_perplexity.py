import subprocess

import pytest

from wherry.store.convert import rewrite_gguf
from wherry.weights.gguf_file import open_gguf
from wherry.weights.recipes import recipe_named

from support.perplexity import our_perplexity, their_perplexity
from support.shared import PEERS

SOURCE = PEERS / "models/smol-135m-f16.gguf"


def their_file(recipe, folder):
    command = [PEERS / "tools/bin/llama-quantize", SOURCE, folder / "theirs.gguf", recipe]
    subprocess.run(command, capture_output=True, check=True)
    return folder / "theirs.gguf"


@pytest.mark.parametrize("recipe", ["q8_0", "q4_K_M"])
def test_our_engine_agrees_with_llama_cpp(recipe, tmp_path):
    path = their_file(recipe, tmp_path)
    assert our_perplexity(path, 6) == pytest.approx(their_perplexity(path, 6), rel=0.01)


@pytest.mark.parametrize("recipe", ["q8_0", "q6_K", "q4_K_M", "q4_K_S"])
def test_our_quantizer_is_as_good_as_llama_quantize(recipe, tmp_path):
    ours, theirs = tmp_path / "ours.gguf", their_file(recipe, tmp_path)
    rewrite_gguf([open_gguf(SOURCE)], recipe_named(recipe), ours, lambda _: None)
    formats = [{n: w.format for n, w in open_gguf(path).weights.items()} for path in (ours, theirs)]
    assert formats[0] == formats[1]
    assert our_perplexity(ours, 16) < 1.01 * our_perplexity(theirs, 16)
