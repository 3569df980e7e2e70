"""`wherry perplexity`: how well a model predicts a text, and what a quantization costs."""

import math
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import numpy as np

from wherry.cli.progress import counting, progress
from wherry.cli.terminal import note, say, table
from wherry.config import EngineConfig, StoreConfig
from wherry.errors import RequestError
from wherry.library.opening import find_spec
from wherry.runner.perplexity import Scorer, Tally, scored
from wherry.store.store import Store
from wherry.system.files import decode_text, read_at_most

_USUAL_CONTEXT = 512


def perplexity(models: list[str], path: Path, context: int | None, most_tokens: int | None) -> None:
    with path.open("rb") as file:
        text = decode_text(read_at_most(file), str(path))
    store, config = Store(StoreConfig.from_env()), EngineConfig.from_env()
    with progress() as show:
        specs = [
            find_spec(m, store, config, lambda status: show(msgspec.to_builtins(status)))
            for m in models
        ]
    context = context or min(_USUAL_CONTEXT, *(spec.estimate.trained_context for spec in specs))
    with ExitStack() as stack:
        scorers = [stack.enter_context(closing(Scorer(spec, context))) for spec in specs]
        for warning in (warning for scorer in scorers for warning in scorer.notes):
            note(f"Warning: {warning}")
        tokens, *others = (
            s.tokenizer.with_start(s.tokenizer.encode_document(text)) for s in scorers
        )
        if any(other != tokens for other in others):
            raise RequestError(
                f"{models[0]} and {models[1]} split the text into different tokens; compare two "
                "quantizations of one model"
            )
        if len(tokens := tokens[: most_tokens + 1 if most_tokens else None]) < 2:
            raise RequestError(f"{path} holds too little text to predict; give a longer one")
        tally = Tally()
        with counting("tokens", len(tokens) - 1) as count:
            for token, rows in scored(scorers, tokens, context):
                tally.add(token, rows)
                count()
    say(_report(models, tally, context))


def _report(models: list[str], tally: Tally, context: int) -> str:
    losses, count = np.array(tally.losses).T, len(tally.losses)

    def with_error(values: np.ndarray) -> tuple[float, float]:
        value = math.exp(min(values.mean(), 700))
        return value, value * values.std() / math.sqrt(count)

    rows = [
        (m, "{:.4f} ± {:.4f}".format(*with_error(own)))
        for m, own in zip(models, losses, strict=True)
    ]
    lines = [table([("MODEL", "PERPLEXITY"), *rows]), ""]
    if len(models) > 1:
        ratio, error = with_error(losses[0] - losses[1])
        mean, tail = np.mean(tally.divergences), np.quantile(tally.divergences, 0.99)
        facts = [
            ("change in perplexity", f"{ratio - 1:+.2%} ± {error:.2%}"),
            ("KL divergence", f"{mean:.5f}, and {tail:.5f} at the 99th percentile"),
            ("same top token", f"{tally.agreements / count:.1%}"),
        ]
        lines += [table(facts), ""]
    return "\n".join([*lines, f"That is over {count} tokens, in windows of {context}."])
