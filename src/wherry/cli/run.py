"""`wherry run`: answers one prompt, or opens the chat prompt."""

import json
import sys

from wherry.cli.chat_client import ChatClient, offering_a_cut, warn_of
from wherry.cli.client import Json
from wherry.cli.pictures import with_pictures
from wherry.cli.terminal import say
from wherry.errors import RequestError, check_length
from wherry.system.files import decode_text, read_at_most


def read_prompt(words: list[str]) -> str:
    """The prompt is what is piped in, and then the words."""
    data = b"" if sys.stdin is None or sys.stdin.isatty() else read_at_most(sys.stdin.buffer)
    prompt = " ".join(filter(None, (decode_text(data, "the input"), *words)))
    check_length(len(prompt))
    return prompt


def run(
    chat_client: ChatClient, shown: Json, prompt: str, typed: str, dimensions: int | None
) -> None:
    """`typed` is the prompt's end. Paths in what was piped in are a stranger's, and stay text."""
    if "embedding" in shown.get("capabilities", []):
        if not prompt:
            raise RequestError(
                f"{chat_client.model} is an embedding model; give it a text to embed"
            )
        request = chat_client.request(input=prompt, dimensions=dimensions)
        warn_of(reply := chat_client.client.call("POST", "/api/embed", request))
        say(json.dumps(reply["embeddings"][0]))
    elif dimensions is not None:
        raise RequestError("--dimensions is for embedding models; leave it out")
    elif prompt:
        words, images = with_pictures(typed, shown)
        with offering_a_cut(" (--truncate)"):
            chat_client.ask(
                "/api/generate", {}, prompt=prompt.removesuffix(typed) + words, **images
            )
    elif sys.stdin.isatty() and sys.stdout.isatty():
        from wherry.cli.repl import converse

        converse(chat_client, shown)
    else:
        chat_client.load()
