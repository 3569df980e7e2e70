"""Small random models that see, with transformers' own processors."""

import io
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from PIL import Image

from support.checkpoints import random_checkpoint
from support.families import EXPERTS, FAMILIES, GEMMA3, HYBRID

_VOCABULARY = 320
_TOWER = {"hidden_size": 64, "intermediate_size": 96}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 96, "patch_size": 4}
_QWEN_TOKENS = {
    "image": "<|image_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "video": "<|video_pad|>",
}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 400, "longest_edge": 6000}}
_DEEP = _QWEN | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_CELLS = {f"r{r}c{c}": f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)}


def _qwen(kind, text, settings, vision, processor="Qwen3VL"):
    pixels = "Qwen2VL", _QWEN_PIXELS
    return text, settings, kind, {"vision_config": vision}, _QWEN_TOKENS, pixels, (processor, {})


def _gemma4(family, **vision):
    vision |= {"head_dim": 32, "num_key_value_heads": 2, "position_embedding_size": 900}
    text, settings = FAMILIES[family]
    return (
        *(text, settings | {"vocab_size_per_layer_input": _VOCABULARY, "pad_token_id": 0}),
        *("gemma4", {"vision_config": _SIGLIP | vision}),
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "video": "<|video|>"}
        | {"boa": "<|audio>", "eoa": "<audio|>"},
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        ("Gemma4", {"feature_extractor": None}),
    )


# The text model's type and settings, the whole one's, its tokens, and its two processors.
TOWERS = {
    "smolvlm": (
        *("llama", {}, "idefics3", {"vision_config": _SIGLIP | {"image_size": 24}}),
        {"image": "<image>", "fake": "<fake_token_around_image>", "all": "<global-img>"}
        | {"end": "<end_of_utterance>"}
        | _CELLS,
        ("Idefics3", {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}}),
        ("Idefics3", {"image_seq_len": 9}),
    ),
    "gemma3": (
        *("gemma3_text", GEMMA3, "gemma3"),
        {"vision_config": _SIGLIP | {"image_size": 56}, "mm_tokens_per_image": 49},
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        ("Gemma3", {"size": {"height": 56, "width": 56}}),
        ("Gemma3", {"image_seq_length": 49}),
    ),
    "gemma4": _gemma4("gemma4", use_clipped_linears=True),
    "gemma4, large": _gemma4("gemma4, experts", standardize=True),
    "qwen2.5-vl": _qwen(
        *(
            "qwen2_5_vl",
            "qwen2_5_vl_text",
            {"rope_parameters": _AXES | {"mrope_section": [2, 3, 3]}},
        ),
        _QWEN | {"window_size": 24, "fullatt_block_indexes": [1]},
        "Qwen2_5_VL",
    ),
    "qwen3-vl": _qwen(
        "qwen3_vl", "qwen3_vl_text", {"head_dim": 32, "rope_parameters": _AXES}, _DEEP
    ),
    "qwen3-vl, experts": _qwen(
        *("qwen3_vl_moe", "qwen3_vl_moe_text"),
        *(EXPERTS | {"head_dim": 32, "rope_parameters": _AXES}, _DEEP),
    ),
    "qwen3.5": _qwen("qwen3_5", "qwen3_5_text", HYBRID, _QWEN | {"num_position_embeddings": 36}),
    "mistral3": (
        *("mistral", {"sliding_window": None, "head_dim": 24}, "mistral3"),
        {
            "vision_config": _SIGLIP
            | {"model_type": "pixtral", "hidden_act": "silu", "head_dim": 32, "image_size": 64}
        },
        {"image": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
        ("Pixtral", {"patch_size": 4, "size": {"longest_edge": 64}}),
        ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    ),
}
_unified, _patches = FAMILIES["gemma4, unified"], {"patch_size": 4, "mm_posemb_size": 70}
TOWERS["gemma4, unified"] = (
    *(_unified[0], {k: v for k, v in _unified[1].items() if k != "outer"}, "gemma4_unified"),
    {"vision_config": _patches | {"mm_embed_dim": 64, "output_proj_dims": 64}},
    TOWERS["gemma4"][4],
    # Its own processor needs torchvision. This one cuts the same patches.
    ("Gemma4", {"patch_size": 12, "pooling_kernel_size": 1, "max_soft_tokens": 70}),
    TOWERS["gemma4"][6],
)
TOWERS["gemma4, large"][1]["use_bidirectional_attention"] = "vision"
_PLACEHOLDERS = {"<image_soft_token>": "<start_of_image>"} | {
    "<|image_pad|>": "<|vision_start|><|image_pad|><|vision_end|>"
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'PLACEHOLDER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}\n{% endfor %}assistant:"
)


def seeing_checkpoint(folder, family):
    """Gives the model and its processor."""
    import torch
    import transformers

    text, settings, kind, outer, tokens, (pixels, sizes), (whole, arguments) = TOWERS[family]
    ids = {f"{name}_token_id": 258 + n for n, name in enumerate(tokens)}
    outer = outer | ids | {"model_type": kind, "image_token_index": 258}
    model = random_checkpoint(
        folder, text, outer=outer, **settings, vocab_size=_VOCABULARY, max_position_embeddings=1024
    )
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            tensor.fill_(-1.5 if name.endswith("min") else 2.0)
        tensor.copy_(tensor.to(torch.float16))
    model.save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens.values())})
    placeholder = _PLACEHOLDERS.get(tokens["image"], tokens["image"])
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    for (name, token), (id_name, id) in zip(tokens.items(), ids.items(), strict=True):
        vars(tokenizer).update({f"{name}_token": token, id_name: id})
    image_processor = getattr(transformers, f"{pixels}ImageProcessorPil")(**sizes)
    image_processor.save_pretrained(folder)
    if whole.startswith(("Qwen", "Gemma4")):
        arguments = arguments | {"video_processor": SimpleNamespace(model_input_names=[])}
    # Those for video need torchvision.
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor = _processor_class(whole)(
            image_processor=image_processor,
            tokenizer=tokenizer,
            chat_template=tokenizer.chat_template,
            **arguments,
        )
    return model, processor


def _processor_class(name):
    """Pixtral's takes one function from a module that needs torchvision, and PIL's has it too."""
    import transformers

    if name != "Pixtral":
        return getattr(transformers, f"{name}Processor")
    package = "transformers.models.pixtral"
    plain = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules[f"{package}.image_processing_pixtral"] = plain
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def picture(width, height, seed=0):
    """Smooth colours with a few sharp edges, as a photograph has."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    made = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    made.paste((250, 250, 10), (width // 5, height // 3, width // 3, height // 2))
    return made


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def distance_from_transformers(reply, model, processor, messages, pictures):
    """The largest gap among a greedy reply's log-probabilities. Token counts must be equal."""
    import torch

    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[pictures], return_tensors="pt", padding=False)
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    with torch.no_grad():
        scores = model.generate(
            **inputs,
            max_new_tokens=len(reply.logprobs),
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
    wanted = torch.stack(scores)[:, 0].log_softmax(-1).topk(5).values.numpy()
    ours = np.array([[other.logprob for other in entry.top_logprobs] for entry in reply.logprobs])
    return float(np.abs(ours - wanted).max())


GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 3}


def two_picture_chat(ours, model, processor, template=None):
    """Gives the distance from transformers, for two pictures with text between them."""
    pictures = [picture(90, 61), picture(33, 70, 1)]
    texts = [{"type": "text", "text": text} for text in ("This", "and", "differ?")]
    parts = [texts[0], {"type": "image"}, texts[1], {"type": "image"}, texts[2]]
    question = {"role": "user", "content": "This[img]and[img]differ?"}
    given = {"images": list(map(saved, pictures)), "template": template, "options": GREEDY}
    reply = ours.generate(question["content"], **given, top_logprobs=5).result()
    return distance_from_transformers(
        reply, model, processor, [question | {"content": parts}], pictures
    )


def check_on_a_gpu(family, folder, backend, monkeypatch):
    import wherry

    model, processor = seeing_checkpoint(folder, family)
    monkeypatch.setenv("WHERRY_BACKEND", backend)
    with wherry.load(folder) as ours:
        assert two_picture_chat(ours, model, processor) < 0.03
