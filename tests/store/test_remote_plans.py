"""Plans for models that have not been pulled."""

import pytest

from wherry.config import StoreConfig
from wherry.runner.model_spec import ModelSpec
from wherry.runner.planning import Planner, PlanRequest
from wherry.store.names import ModelName
from wherry.store.remote import Variant, remote_variants
from wherry.weights.gguf_file import header_only

from support.checkpoints import converted, random_checkpoint
from support.families import FAMILIES
from support.ggufs import random_llama
from support.registry import FileHost, Hub, Registry
from support.server import Server
from support.stepping import engine_config


def planner(memory=1 << 32):
    return Planner(engine_config(memory=memory), PlanRequest())


def of_file(path):
    return planner().of_spec(ModelSpec.of_files({"m.gguf": path}, "m", engine_config()))


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen35moe", "granite4", "deepseek-v3", "gpt-oss", "phi3, long rope"]
)
def test_a_header_alone_gives_the_plan_of_the_whole_file(family, tmp_path):
    random_checkpoint(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    data = (path := converted(tmp_path, tmp_path / "m.gguf")).read_bytes()
    variant = Variant("a", len(data), lambda: header_only(data[:100_000], len(data), "m"))
    found = planner().of_variants("m", [variant])
    assert found | of_file(path) == found


def test_a_registrys_model_is_planned_from_the_start_of_its_file(tmp_path):
    data = (path := random_llama(tmp_path / "m.gguf")).read_bytes()
    with FileHost() as files, Registry(files) as registry:
        name = ModelName.parse(registry.publish("boat", {"model": data}))
        with remote_variants(StoreConfig.from_env(), name, insecure=True) as variants:
            assert of_file(path).items() <= planner().of_variants("m", variants).items()
        assert files.sent < 40_000 < len(data)


def test_the_best_quantization_that_fits_is_named(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 8}
    random_checkpoint(folder := tmp_path / "source", "llama", **sizes)
    paths = {
        tag: converted(folder, tmp_path / tag, tag) for tag in ("Q4_K_M", "Q8_0", "F16", "F32")
    }
    ggufs = {f"boat-{tag}.gguf": path.read_bytes() for tag, path in paths.items()}
    ggufs["boat-Q6_K.gguf"] = ggufs["boat-Q8_0.gguf"].replace(b"llama", b"mamba")
    needs = of_file(paths["Q8_0"])["devices"]["cpu"]
    memory = sum(needs[kind] for kind in ("weights", "workspace", "cache", "runtime")) + 10**6
    with FileHost() as files, Hub(files) as hub:
        hub.repositories["crew/ggufs"] = ggufs
        hub.repositories["crew/floats"] = {p.name: p.read_bytes() for p in folder.iterdir()}
        env = {"HF_ENDPOINT": f"http://{hub.host}", "WHERRY_MEMORY": str(memory)}
        with Server(tmp_path / "server", **env) as server:
            for name in ("hf.co/crew/ggufs:Q8_0", "hf.co/crew/floats"):
                found = server.ok("/api/plan", model=name, remote=True)
                assert (found["fits"], found["quantization"], found["best"]) == (
                    True,
                    "Q8_0",
                    "Q8_0",
                )
                assert found["devices"]["cpu"] == needs
            done = server.cli("plan", "hf.co/crew/ggufs:F32")
            assert b"wherry pull hf.co/crew/ggufs:Q8_0" in done.stdout, done.stderr
            assert done.returncode == 1 and b"needs" in done.stderr
            assert "'mamba'" in server.refusal(
                "/api/plan", model="hf.co/crew/ggufs:Q6_K", remote=True
            )
            assert not server.stored() and files.sent < 10**6
