"""Two tools, which pydantic checks, and a model that writes at random under a grammar."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from wherry.protocol.messages import Request
from wherry.text.constraints.grammars import Grammars
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

from support.ggufs import MARKERS, TAGS, write_llama
from support.replies import tool

Word = Annotated[str, Field(max_length=4)]


class Stop(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    at: Annotated[int, Field(ge=1, le=99)]
    then: "Stop | None" = None


class Trip(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    by: Literal["boat", "12"]
    code: Annotated[str, Field(pattern="^[A-C]{2}$")] = "AA"
    fast: bool
    name: Word
    note: Word | None = None
    stop: Stop | None = None
    tags: Annotated[list[Literal["a", 1]], Field(min_length=1)] = ["a"]


MODELS = {"go": Trip, "go_on": Stop}
SCHEMAS = {name: model.model_json_schema() for name, model in MODELS.items()}
TRIP = {"by": "12", "fast": True, "name": "a<\n", "note": "7", "stop": {"at": 3}, "tags": ["a", 1]}


class Model:
    """Writes what it is told for as long as that is allowed, and otherwise at random."""

    def __init__(self, path):
        self.tokenizer = Tokenizer(open_gguf(path).metadata)
        self.vocabulary, self.grammars = self.tokenizer.vocabulary, Grammars(self.tokenizer)

    def reply(self, request, reply_format, wish="", seed=0, is_spelt=False):
        grammar, _ = self.grammars.for_request(request, reply_format)
        encode = self.tokenizer.encode_plain if is_spelt else self.tokenizer.encode
        wanted, ends = encode(wish), sorted(self.vocabulary.end_tokens)
        random, pieces = np.random.default_rng(seed), []
        for place in range(2000):
            logits = random.normal(size=len(self.vocabulary) + 70).astype(np.float32)
            logits[wanted[place : place + 1] or ends] += 100
            grammar.mask(logits)
            assert np.isfinite(logits.max())
            if (token := int(logits.argmax())) in ends:
                return pieces
            grammar.advance(token)
            pieces.append(self.vocabulary.piece(token))
        raise AssertionError(b"".join(pieces))

    def text(self, *arguments, **settings):
        return b"".join(self.reply(*arguments, **settings)).decode()


def model_in(folder):
    pieces = [text.encode() for text in MARKERS + TAGS]
    return Model(write_llama(folder / "m.gguf", {}, {}, pieces))


def asking(schemas=SCHEMAS, strict=False, **fields):
    tools = tuple(tool(name, schema) for name, schema in schemas.items())
    for each in tools:
        each["function"]["strict"] = strict
    return Request(tools=tools, **fields)


def check(calls):
    assert calls
    for name, arguments in calls:
        MODELS[name].model_validate(arguments)
