import pytest

from support.loras import check_adapter_on_a_gpu
from support.towers import check_on_a_gpu

pytest.importorskip("peft")


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
def test_a_tower(family, tmp_path, monkeypatch):
    check_on_a_gpu(family, tmp_path, "cuda", monkeypatch)


def test_an_adapter(tmp_path, monkeypatch):
    check_adapter_on_a_gpu(tmp_path, "cuda", monkeypatch)
