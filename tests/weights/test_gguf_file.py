import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wherry.errors import ModelFileError
from wherry.models import build_graph
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

from support.ggufs import random_llama


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_llama(tmp_path_factory.mktemp("gguf") / "m.gguf", width=64)


def text(data):
    return struct.pack("<Q", len(data)) + data


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def one_tensor(size, offset, type_id=0):
    return header(1, 0) + text(b"t") + struct.pack("<IQIQ", 1, size, type_id, offset) + bytes(1000)


def test_it_reads_what_the_gguf_package_reads(model):
    ours, theirs = open_gguf(model), gguf.GGUFReader(model)
    fields = {key: f.contents() for key, f in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata.values == fields
    for tensor in theirs.tensors:
        weight = ours.weights[tensor.name]
        assert (weight.format.name, weight.shape[::-1]) == (
            tensor.tensor_type.name,
            tuple(tensor.shape),
        )
        assert np.array_equal(weight.raw().ravel(), tensor.data.view(np.uint8).ravel())


@pytest.mark.parametrize(
    ("data", "clue"),
    [
        (b"", "not a GGUF"),
        (b"<!DOCTYPE html>", "not a GGUF"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (header(0, 1) + struct.pack("<Q", 2**60), "truncated"),
        (header(2**60, 0), "the limit is"),
        (header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**23), "truncated"),
        (one_tensor(2**18, 0), "truncated"),
        (one_tensor(8, 2**64 - 32), "truncated"),
        (one_tensor(8, 0, type_id=999), "unknown format number 999"),
        (
            header(0, 1) + text(b"general.architecture") + b"\x08\0\0\0" + text(b"llama"),
            "lacks llama",
        ),
    ],
)
def test_a_broken_file_gets_one_sentence(data, clue, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ModelFileError, match=clue) as caught:
        build_graph(open_gguf(tmp_path / "bad.gguf"))
    assert "bad.gguf" in str(caught.value) and "; " in str(caught.value)


@settings(max_examples=300)
@given(st.data())
def test_damage_anywhere_in_the_header_is_refused_or_harmless(model, data):
    damaged = bytearray(model.read_bytes())
    end = min(weight.offset for weight in open_gguf(model).weights.values())
    for at in data.draw(st.lists(st.integers(0, end), min_size=1, max_size=4)):
        damaged[at] = data.draw(st.integers(0, 255))
    path = model.with_name("damaged.gguf")
    path.unlink(missing_ok=True)
    path.write_bytes(damaged)
    try:
        file = open_gguf(path)
        build_graph(file)
        Tokenizer(file.metadata).encode("hello")
    except ModelFileError as error:
        assert "damaged.gguf" in str(error)
    else:
        assert all(w.offset + w.size <= len(damaged) for w in file.weights.values())
