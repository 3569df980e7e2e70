"""OpenAI's and Anthropic's own clients. They do not retry, which would hide a failure."""

import anthropic
import openai
import pydantic


def openai_client(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def anthropic_client(url, key="unused"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120)


def valid(kind, documents):
    """The clients themselves check nothing, and other SDKs are stricter."""
    return pydantic.TypeAdapter(list[kind]).validate_python(documents)
