"""Log-probabilities in the form that Ollama's and OpenAI's chat routes share."""

from collections.abc import Iterable

from wherry.protocol.messages import Json, Logprob


def logprob_entries(logprobs: Iterable[Logprob]) -> list[Json]:
    return [_entry(x) | {"top_logprobs": list(map(_entry, x.top_logprobs))} for x in logprobs]


def _entry(logprob: Logprob) -> Json:
    return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.piece)}
