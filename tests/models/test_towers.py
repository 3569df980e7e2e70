import pytest
import torch
import transformers

import wherry

from support.towers import (
    GREEDY,
    TOWERS,
    distance_from_transformers,
    picture,
    saved,
    seeing_checkpoint,
    two_picture_chat,
)


@pytest.mark.parametrize("family", TOWERS)
def test_random_tower(family, tmp_path):
    model, processor = seeing_checkpoint(tmp_path, family)
    with wherry.load(tmp_path) as ours:
        assert two_picture_chat(ours, model, processor) < 0.03


@pytest.mark.slow
def test_smolvlm(smolvlm_folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        smolvlm_folder, dtype=torch.float32
    )
    processor = transformers.AutoProcessor.from_pretrained(smolvlm_folder)
    seen, text = picture(900, 200), "What is in it?"
    with wherry.load(smolvlm_folder) as ours:
        reply = ours.generate(text, images=[saved(seen)], options=GREEDY, top_logprobs=5).result()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    assert distance_from_transformers(reply, model, processor, messages, [seen]) < 0.1
