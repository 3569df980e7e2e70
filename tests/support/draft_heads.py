"""Checkpoints with a multi-token prediction layer, which transformers' own class runs."""

from types import SimpleNamespace

import numpy as np

from wherry.backends.devices import FreeMemory
from wherry.backends.drivers import discover
from wherry.backends.loading import load_placed
from wherry.backends.placement import Placement
from wherry.engine.scheduler import Scheduler
from wherry.engine.spec.draft_head import DraftHeadProposer
from wherry.graph.stages import placed_layers
from wherry.protocol.step import whole_row
from wherry.runner.model_files import ModelFiles

from support.checkpoints import converted, random_checkpoint
from support.families import FAMILIES
from support.stepping import engine_config, relative_error, roomy_capacity
from support.traffic import Follower, engine_on

_QWENS = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}


def checkpoint_with_head(folder, family, echoes=False):
    """Gives the model, and a function from tokens and rows to the head's logits and rows.

    With `echoes`, both models' layers add little, so the head often agrees with the model.
    """
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.modeling_layers import MtpLayer

    model_type, settings = FAMILIES[family]
    model = random_checkpoint(folder, model_type, **settings)
    decoder, width = model.model, model.config.hidden_size
    last = len(decoder.layers) - 1
    head = MtpLayer(model.config, type(decoder.layers[-1]), type(decoder.norm), last).eval()
    for name, tensor in head.state_dict().items():
        is_gain = "norm" in name
        torch.nn.init.normal_(tensor, float(is_gain and tensor.any()), 0.3 if is_gain else 0.12)
    if echoes:
        head.eh_proj.weight.data = torch.hstack(
            [torch.eye(width), 0.02 * torch.randn(width, width)]
        )
        head.post_norm.load_state_dict(decoder.norm.state_dict())
        head.enorm.weight.data.fill_(not family.startswith("qwen"))
        for name, tensor in (*decoder.state_dict().items(), *head.state_dict().items()):
            tensor *= 0.003 if any(n in name for n in ("o_proj", "out_proj", "down_proj")) else 1
        model.save_pretrained(folder)
    layer = f"model.layers.{last + 1}"
    names = {n: f"{layer}.{n}" for n in _QWENS} | {"post_norm": f"{layer}.shared_head.norm"}
    names = _QWENS if family.startswith("qwen") else names | {"mtp_block": layer}
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"{names[module]}.{rest}"] = tensor
    save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def run(tokens, rows):
        embeddings, positions = (
            decoder.embed_tokens(torch.tensor([tokens])),
            torch.arange(len(tokens)),
        )
        axes = positions.expand(3, 1, -1) if family.startswith("qwen35") else positions[None]
        turns = decoder.rotary_emb(embeddings, axes)
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        hidden = head(embeddings, torch.tensor(rows)[None], turns, mask, positions[None], None)
        return model.lm_head(hidden)[0].numpy(), hidden[0].numpy()

    return model, run


def proposing(path, devices=None, clock=lambda: 0):
    """An engine that drafts with the file's head, its proposer, and what must be closed."""
    config = engine_config(backend=devices)
    _, graph, head, notes = ModelFiles.of("model", [path]).open(config)
    assert not notes
    memory = discover(config)[0] if devices else FreeMemory(1 << 30)
    home, capacity, own = next(iter(memory.devices)), roomy_capacity(graph), roomy_capacity(head)
    placement = Placement((home,) * len(placed_layers(graph)), capacity, {})
    loaded = load_placed(graph, placement, memory, config, head, own)
    proposer = DraftHeadProposer(loaded.draft, head, own, loaded.backend, graph, clock)
    scheduler = Scheduler.for_graph(graph, capacity)
    return engine_on(loaded.backend, scheduler, 100, proposers=[proposer]), proposer, loaded


def check_drafts_against_transformers(folder, family, backend=None, length=150):
    """The head's logits for a first draft token and for later ones, after a prompt in chunks."""
    import torch

    model, head = checkpoint_with_head(folder, family)
    engine, proposer, loaded = proposing(converted(folder, folder / "model.gguf"), backend)
    script, seen = np.random.default_rng(0).integers(0, 256, length + 9).tolist(), []
    engine.scheduler.add(sequence := Follower(script, length, drafts=3))
    while len(sequence.tokens) == length:
        engine.step()
    likeliest = proposer._likeliest
    proposer._likeliest = lambda row: seen.append(whole_row(row).copy()) or likeliest(row)
    free = SimpleNamespace(expected=1, min_chance=lambda _: 0, plus=lambda _: free)
    drafts = [d.token for d in proposer.propose([sequence], [sequence], free)[sequence]]
    loaded.close()
    assert len(drafts) == 3
    tokens = script[: length + 1]
    with torch.no_grad():
        rows = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0].numpy()
    rows = np.vstack([0 * rows[:1], rows])
    for draft, found in zip(drafts, seen, strict=True):
        logits, own = head(tokens, rows)
        assert relative_error(found, logits[-1]) < 1e-2
        tokens, rows = [*tokens, draft], np.vstack([rows, own[-1:]])
