"""The GGUF conventions of each vision tower, proved by programs that share no code with ours."""

import base64
import json

import pytest
from safetensors.numpy import load_file, save_file

import wherry
from wherry.store.checkpoint import Checkpoint
from wherry.store.convert import convert_projector
from wherry.store.local import model_files
from wherry.weights.gguf_file import open_gguf

from support.checkpoints import converted
from support.llama_cpp import llama_server
from support.server import Server
from support.shared import PEERS
from support.towers import GREEDY, TOWERS, picture, saved, seeing_checkpoint, two_picture_chat


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("ollama"), [str(PEERS / "ollama/bin/ollama")]) as running:
        yield running


def as_on_the_hub(folder, family):
    """Ollama's importer reads the keys that published configs have."""
    config = json.loads((folder / "config.json").read_text())
    text, vision = config["text_config"], config["vision_config"]
    rope = text["rope_parameters"]
    text |= {
        "rope_theta": rope.get("rope_theta", 1e6),
        "rope_scaling": rope | {"type": "mrope"} if family == "qwen2.5-vl" else rope,
        "full_attention_interval": 4,
    }
    vision |= {"rope_theta": vision.get("rope_parameters", {}).get("rope_theta", 1e4)}
    if family.startswith("gemma"):
        text |= {k: v for k, v in TOWERS[family][1].items() if "global" in k} | {
            "rope_scaling": None
        }
    if family in ("gemma3", "qwen2.5-vl"):
        config = text | config
    (folder / "config.json").write_text(json.dumps(config))
    if family == "gemma3":
        tensors = load_file(folder / "model.safetensors").items()
        renamed = {n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in tensors}
        save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4", "gemma4, large", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "mistral3"]
)
def test_we_see_as_transformers_does_with_the_tower_that_ollama_wrote(family, ollama, tmp_path):
    model, processor = seeing_checkpoint(tmp_path, family)
    as_on_the_hub(tmp_path, family)
    files = {p.name: ollama.upload(p) for p in tmp_path.iterdir() if p.is_file()}
    ollama.ok("/api/create", model="imported", files=files, stream=False)
    # Its files do not say how pictures are sized, which is then as for the published models.
    sizer = processor.image_processor
    if family.startswith("gemma4"):
        sizer.max_soft_tokens = 280
    if family == "qwen2.5-vl":
        sizer.size = type(sizer.size)(shortest_edge=56 * 56, longest_edge=12845056)
    with wherry.load(ollama.blob_of("imported")) as ours:
        assert two_picture_chat(ours, model, processor, "user:{{ .Prompt }}assistant:") < 0.03


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4, large", "qwen2.5-vl", "qwen3-vl", "mistral3"]
)
def test_llama_cpp_sees_as_we_do_with_our_projector(family, tmp_path):
    seeing_checkpoint(source := tmp_path / "source", family)
    path, projector = converted(source, tmp_path / "model.gguf"), tmp_path / "mmproj.gguf"
    convert_projector(Checkpoint(model_files(source), "it"), open_gguf(path), projector, print)
    # llama.cpp resizes in its own way, and takes the published size of windows for granted.
    side = {"gemma3": 56, "qwen2.5-vl": 24, "gemma4, large": 96}.get(family, 48)
    # transformers puts these around a picture, and llama.cpp does not.
    gap = "\n\n" * (family == "gemma3")
    data = saved(picture(side, side))
    with wherry.load(tmp_path) as ours:
        reply = ours.generate(
            "a[img]b", raw=True, images=[data], options=GREEDY, top_logprobs=5
        ).result()
    flags = ["--mmproj", projector, "--no-jinja", "--chat-template", "chatml"]
    flags += ["--image-min-tokens", "64", "--image-max-tokens", "64"] * family.startswith("gemma4")
    with llama_server(path, *flags) as http:
        marker = http.get("/props").json().get("media_marker", "<__media__>")
        prompt = {
            "prompt_string": f"a{gap}{marker}{gap}b",
            "multimodal_data": [base64.b64encode(data).decode()],
        }
        sampling = {"n_predict": 1, "n_probs": 5, "grammar": "root ::= [a-z]", "temperature": 0}
        theirs = http.post("/completion", json={"prompt": prompt, **sampling}).json()
    assert theirs["tokens_evaluated"] == reply.prompt_tokens
    wanted = [entry["logprob"] for entry in theirs["completion_probabilities"][0]["top_logprobs"]]
    assert [entry.logprob for entry in reply.logprobs[0].top_logprobs] == pytest.approx(
        wanted, abs=0.03
    )
