"""A model's file with one odd value is refused in words, or it runs."""

import json
import math
import os

import gguf
import pytest

import wherry
from wherry.errors import WherryError
from wherry.models import checkpoint_family, family_named
from wherry.weights.gguf_file import open_gguf
from wherry.weights.gguf_writer import Output, write_gguf
from wherry.weights.metadata import Metadata

from support.checkpoints import converted, random_checkpoint
from support.families import FAMILIES
from support.mangling import ABSENT, CASES, ODD, noting, variants

NAMES = list(FAMILIES) if "MANGLED_CASES" in os.environ else ["gemma4"]
IN_GGUF = [ABSENT, True, 0, 1, 3, -1, 2**31 - 1, 2**62, 0.5, 1e308, 1e-320, math.nan, math.inf, "x"]
_Type = gguf.GGUFValueType
_TYPES = {bool: _Type.BOOL, int: _Type.INT64, float: _Type.FLOAT64, str: _Type.STRING}


@pytest.fixture(scope="module", params=NAMES)
def folder(request, tmp_path_factory):
    model_type, settings = FAMILIES[request.param]
    random_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), model_type, **settings)
    return folder


def answer(path):
    with wherry.load(str(path), threads=1) as model:
        return model.generate("the", raw=True, options={"num_predict": 2}).result()


@pytest.mark.parametrize(
    "odd",
    [
        {"num_kv_shared_layers": 2**63},
        {"head_dim": True},
        {"rms_norm_eps": 1e308},
        {"num_key_value_heads": 2**31 - 1},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 1e-320}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 1e30}},
    ],
)
def test_settings_that_are_out_of_range(tmp_path, odd):
    model_type, settings = FAMILIES["gemma4"] if "num_kv_shared_layers" in odd else ("llama", {})
    random_checkpoint(tmp_path, model_type, **settings)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | odd))
    with pytest.raises(WherryError, match="download"):
        converted(tmp_path, tmp_path / "out.gguf")


def test_a_ggufs_keys(folder, tmp_path):
    file, failures = open_gguf(converted(folder, tmp_path / "sound.gguf")), []
    assert answer(tmp_path / "sound.gguf").output_tokens
    tensors = [Output(name, weight, weight.format) for name, weight in file.weights.items()]
    cases = variants(dict(file.metadata.values), "keys", IN_GGUF, CASES // 2)
    for number, (description, values) in enumerate(cases):
        lists = {key: set(map(type, v)) for key, v in values.items() if isinstance(v, list)}
        if "general.architecture" not in values or any(len(kinds) > 1 for kinds in lists.values()):
            continue
        types = {key: (_Type.ARRAY, *map(_TYPES.get, kinds)) for key, kinds in lists.items()}
        types |= {key: (_TYPES[type(v)],) for key, v in values.items() if key not in lists}
        write_gguf(path := tmp_path / f"{number}.gguf", values, types, tensors, lambda *_: None)
        with noting(failures, description):
            answer(path)
        path.unlink()
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_checkpoints_settings(folder, tmp_path, name):
    sound, failures = (folder / name).read_text(), []
    try:
        for description, document in variants(json.loads(sound), name, [*ODD, 2**31 - 1]):
            (folder / name).write_text(json.dumps(document))
            with noting(failures, description):
                converted(folder, tmp_path / "out.gguf")
    finally:
        (folder / name).write_text(sound)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", ["gemma3n", "llama4"])
def test_a_family_that_does_not_run_is_refused_by_name(name):
    with pytest.raises(WherryError, match=f"family '{name}'.*llama"):
        family_named(name, "the file")
    with pytest.raises(WherryError, match=f"family '{name}_text'"):
        checkpoint_family(Metadata({"model_type": f"{name}_text"}, "config.json"))
