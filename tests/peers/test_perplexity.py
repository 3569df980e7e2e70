import subprocess
from functools import cache

import pytest

from wherry.store.convert import rewrite_gguf
from wherry.weights.gguf_file import open_gguf
from wherry.weights.recipes import recipe_named

from support.perplexity import our_losses, perplexity, their_perplexity
from support.shared import PEERS

SOURCE = PEERS / "models/smol-135m-f16.gguf"


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """The file that llama-quantize makes by a recipe, and our losses on it."""
    folder = tmp_path_factory.mktemp("theirs")

    @cache
    def made(recipe):
        command = [PEERS / "tools/bin/llama-quantize", SOURCE, path := folder / recipe, recipe]
        subprocess.run(command, capture_output=True, check=True)
        return path, our_losses(path, 16)

    return made


@pytest.mark.parametrize("recipe", ["q8_0", "q4_K_M"])
def test_our_engine_agrees_with_llama_cpp(recipe, theirs):
    path, losses = theirs(recipe)
    assert perplexity(losses[:6]) == pytest.approx(their_perplexity(path, 6), rel=0.01)


@pytest.mark.parametrize("recipe", ["q8_0", "q6_K", "q4_K_M", "q4_K_S"])
def test_our_quantizer_is_as_good_as_llama_quantize(recipe, theirs, tmp_path):
    ours, (their_file, losses) = tmp_path / "ours.gguf", theirs(recipe)
    rewrite_gguf(open_gguf(SOURCE), recipe_named(recipe), ours, lambda _: None)
    formats = [{n: w.format for n, w in open_gguf(p).weights.items()} for p in (ours, their_file)]
    assert formats[0] == formats[1]
    assert perplexity(our_losses(ours, 16)) < 1.01 * perplexity(losses)
