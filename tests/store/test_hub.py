import base64

import gguf
import huggingface_hub
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.store.checkpoint import Checkpoint
from wherry.store.convert import convert_projector
from wherry.store.hub import pull_from_hub
from wherry.store.local import local_name, model_files
from wherry.store.names import ModelName
from wherry.weights.gguf_file import open_gguf

from support.checkpoints import converted, random_checkpoint
from support.ggufs import random_llama, scripted_llama, split
from support.quantized import modelopt_nvfp4, quantized_checkpoint
from support.registry import TOKEN, FileHost, Hub
from support.server import Server, digest
from support.stores import store_at
from support.towers import picture, saved, seeing_checkpoint


@pytest.fixture(scope="module")
def hub():
    with FileHost() as files, Hub(files) as running:
        yield running


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("hub"), HF_ENDPOINT=f"http://{hub.host}", HF_TOKEN=TOKEN
    ) as running:
        yield running


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pull(server, name):
    server.ok("/api/pull", model=name, stream=False)
    assert server.generate(name, raw=True, options={"num_predict": 1})["eval_count"] == 1
    return server.ok("/api/show", model=name)


def test_the_tag_chooses_among_gguf_files(hub, server, tmp_path):
    for name, kind in (("m-Q4_K_M", Kind.Q4_K), ("m.Q8_0", Kind.Q8_0), ("mmproj-F16", Kind.F16)):
        random_llama(tmp_path / f"{name}.gguf", kind)
    hub.repositories["crew/many"] = contents(tmp_path) | {
        "system": b"Ahoy.",
        "params": b'{"top_k": 3}',
    }
    for tag, format in (("", "Q4_K"), (":q8_0", "Q8_0"), (":m.Q8_0.gguf", "Q8_0")):
        shown = pull(server, f"hf.co/crew/many{tag}")
        assert (shown["tensors"][0]["type"], shown["system"]) == (format, "Ahoy.")
    assert "Q4_K_M, Q8_0" in server.refusal(
        "/api/pull", 404, model="hf.co/crew/many:Q2_K", stream=False
    )
    assert "HF_TOKEN" in server.refusal("/api/pull", 404, model="hf.co/crew/none", stream=False)


def test_a_projector_comes_along(hub, server, tmp_path):
    seeing_checkpoint(source := tmp_path / "source", "gemma3")
    (made := tmp_path / "made").mkdir()
    model = open_gguf(converted(source, made / "m-Q8_0.gguf", "Q8_0"))
    convert_projector(Checkpoint(model_files(source), "it"), model, made / "mmproj-m.gguf", print)
    images, options = [base64.b64encode(saved(picture(60, 40))).decode()], {"num_predict": 1}
    for name, folder in {"crew/eyes": source, "crew/eyes-GGUF": made}.items():
        hub.repositories[name] = contents(folder)
        assert "vision" in pull(server, f"hf.co/{name}")["capabilities"]
        reply = server.generate(f"hf.co/{name}", "?", raw=True, images=images, options=options)
        assert reply["prompt_eval_count"] == 49 + 7


def test_a_split_gguf_is_joined(hub, server, tmp_path):
    whole = gguf.GGUFReader(random_llama(tmp_path / "whole"))
    split(tmp_path / "whole", parts := tmp_path / "parts")
    hub.repositories["crew/split"] = contents(parts)
    assert len(hub.repositories["crew/split"]) == 3
    blob = pull(server, "hf.co/crew/split")["modelfile"].split("\nFROM ")[1].split("\n")[0]
    joined = open_gguf(tmp_path / blob).weights
    assert all(joined[t.name].raw().tobytes() == t.data.tobytes() for t in whole.tensors)


def test_private_safetensors_shards_are_converted_once(hub, server, tmp_path):
    random_checkpoint(tmp_path, "qwen3", shard_size="200KB", head_dim=32)
    files = hub.repositories["private/model"] = contents(tmp_path)
    assert pull(server, "hf.co/private/model")["details"]["quantization_level"] == "Q8_0"
    assert not any("Authorization" in headers for _, _, headers in hub.files.requests)
    shards = [digest(data) for name, data in files.items() if name.endswith(".safetensors")]
    assert len(shards) > 2 and all(
        server.http.head(f"/api/blobs/{d}").status_code == 404 for d in shards
    )
    sent = hub.files.sent
    pull(server, "hf.co/private/model")
    assert hub.files.sent == sent


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(hub, server):
    hub.repositories["crew/odd"] = {
        "config.json": b'{"model_type": "mamba"}',
        "model.safetensors": bytes(9999),
    }
    sent = hub.files.sent
    assert "'mamba'" in server.refusal("/api/pull", model="hf.co/crew/odd", stream=False)
    assert hub.files.sent - sent < 100


def test_a_quantized_checkpoint_keeps_its_width_or_is_refused_early(hub, server, tmp_path):
    quantized_checkpoint(tmp_path, {"quantization": {"quant_algo": "NVFP4"}}, modelopt_nvfp4)
    files = hub.repositories["crew/narrow"] = contents(tmp_path)
    awq = b'{"quantization": {"quant_algo": "W4A16_AWQ"}}'
    hub.repositories["crew/awq"] = files | {"hf_quant_config.json": awq}
    sent = hub.files.sent
    assert "W4A16_AWQ" in server.refusal("/api/pull", model="hf.co/crew/awq", stream=False)
    again = server.refusal("/api/pull", model="hf.co/crew/narrow:q8_0", stream=False)
    assert "already NVFP4" in again
    assert hub.files.sent - sent < 3000
    assert pull(server, "hf.co/crew/narrow")["details"]["quantization_level"] == "NVFP4"


def test_a_pull_waits_as_told_and_repairs_a_model_that_is_loaded(hub, server, tmp_path):
    whole = scripted_llama(tmp_path / "m-Q8_0.gguf", ["right"]).read_bytes()
    hub.repositories["crew/worn"] = contents(tmp_path) | {"system": "Ahoy.".encode("utf-16")}
    hub.waits = {"tree": "0", "system": "0"}
    server.ok("/api/pull", model="hf.co/crew/worn", stream=False)
    server.blob_of("hf.co/crew/worn").write_bytes(whole.replace(b"right", b"wrong"))
    assert server.generate("hf.co/crew/worn")["response"] == "wrong"
    assert pull(server, "hf.co/crew/worn")["system"] == "Ahoy."
    assert server.generate("hf.co/crew/worn")["response"] == "right"


def refused_early(hub, server, name, status=400):
    sent = hub.files.sent
    message = server.refusal("/api/pull", status, model=f"hf.co/{name}", stream=False)
    assert hub.files.sent - sent < 50_000
    return message


def test_side_files_and_a_whole_files_parts_are_passed_over(hub, server, tmp_path):
    split(random_llama(tmp_path / "m-Q8_0.gguf"), tmp_path)
    sides = ("mtp-m", "imatrix", "eagle3-m", "dflash-m", "dspark-m", "MMPROJ")
    files = contents(tmp_path) | {f"{name}-Q4_K_M.gguf": b"no model" for name in sides}
    hub.repositories["crew/sides"] = files
    pull(server, "hf.co/crew/sides")
    assert server.blob_of("hf.co/crew/sides").read_bytes() == files["m-Q8_0.gguf"]
    assert not any("crew/sides/resolve" in path and "-of-" in path for _, path, _ in hub.requests)


def test_what_cannot_run_is_refused_before_its_weights(hub, server, tmp_path):
    odd = random_llama(tmp_path / "odd", architecture="mamba").read_bytes()
    hub.repositories["crew/mamba"] = hub.repositories["gated/m"] = {"m-Q8_0.gguf": odd}
    assert len(odd) > 10**6 and "'mamba'" in refused_early(hub, server, "crew/mamba")
    assert "HF_TOKEN" in refused_early(hub, server, "gated/m", 502)
    random_checkpoint(tmp_path, "mistral")
    (tmp_path / "tokenizer.json").rename(tmp_path / "tekken.json")
    hub.repositories["crew/tekken"] = contents(tmp_path)
    assert "tekken.json" in refused_early(hub, server, "crew/tekken")


def test_a_new_converter_converts_again(hub, tmp_path, monkeypatch):
    random_checkpoint(tmp_path, "llama")
    hub.repositories["crew/again"], store, statuses = (
        contents(tmp_path),
        store_at(tmp_path / "s"),
        [],
    )
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://{hub.host}")
    template = f"http://{hub.host}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    names = set()
    for version in (1, 1, 2):
        for module in ("hub", "local"):
            monkeypatch.setattr(f"wherry.store.{module}.CONVERTER_VERSION", version)
        pull_from_hub(store, ModelName.parse("hf.co/crew/again"), statuses.append)
        names.add(local_name(tmp_path, {"model.safetensors": "d"}))
    assert [each.status for each in statuses].count("writing manifest") == len(names) == 2
