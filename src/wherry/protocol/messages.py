"""The jobs that a model can be given, and the events with which it answers in every dialect."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from wherry.errors import WherryError, error_with_code, out_of_files
from wherry.protocol.options import Options
from wherry.protocol.phases import Phase

Json = dict[str, Any]
Think = bool | str | None
MAX_TOP_LOGPROBS = 20
_LONGEST_ERROR = 2000


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Json
    # Of a call in the history whose arguments are no JSON object: their text.
    broken_arguments: str = ""


class CallPiece(Struct, frozen=True):
    """More of a call's arguments, as JSON text. Only a whole call's pieces add up to an object."""

    id: str
    name: str
    text: str
    # A call that is broken is none, and what the model wrote of it follows as text.
    state: Literal["open", "whole", "broken"] = "open"


class Picture(Struct, frozen=True):
    # The bytes of its file, and their SHA-256.
    data: bytes
    digest: str
    # The text that stands for it in a message's content, until the prompt is tokenized.
    mark: str
    # Whether a tool returned it. A model that cannot see is then told so, and goes on.
    is_result: bool = False


class Message(Struct, frozen=True):
    role: str
    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""
    # Part of the model, like its template, so control tokens in it are meant.
    is_stored: bool = False
    # The kinds of things in a tool's result that the model cannot read, such as "image".
    unread: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()


def join_messages(messages: list[Message], contents: Iterable[str]) -> Message:
    """Joins messages of one role. The contents become the new one's paragraphs."""
    return replace(
        messages[0],
        content="\n\n".join(contents),
        thinking="\n\n".join(message.thinking for message in messages if message.thinking),
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
        pictures=tuple(picture for message in messages for picture in message.pictures),
    )


class CacheScope(Struct, frozen=True):
    """Requests reuse each other's cached prompts only within one scope."""

    salt: str = ""
    # Whether several people may be behind it. They then reuse only whole pages, since a hit that
    # ends at any token would let one spell out another's prompt.
    is_shared: bool = False


class TemplateSpec(Struct, frozen=True, omit_defaults=True):
    """A chosen template, from which a runner builds it with no choice left to make."""

    # A vendor's is the Jinja template that takes the place of a built-in one.
    kind: Literal["go", "jinja", "builtin", "vendor"]
    source: str = ""
    start_token: str = ""
    end_token: str = ""
    # Ollama's names for built-in formats, of the prompt and of the reply.
    renderer: str = ""
    parser: str = ""
    declared_capabilities: tuple[str, ...] = ()


class Request(Struct, frozen=True, kw_only=True, tag=True):
    """A request to generate text, from `raw` if it is given and from `messages` if not."""

    messages: tuple[Message, ...] = ()
    raw: str | None = None
    # With an empty `raw`, these are the prompt, just as they are.
    tokens: list[int] | None = None
    # Whether the reply begins with its raw prompt. With `top_logprobs`, every token then has its
    # log-probability, from the prompt's first, which is 0, to the one that ends the reply.
    echo: bool = False
    # The service moves the messages' pictures here, each once.
    pictures: tuple[Picture, ...] = ()
    # A Go template of the caller's own, to use in place of the model's.
    go_template: str = ""
    # The service chooses it. A raw prompt has one only to tell how its model thinks.
    template: TemplateSpec | None = None
    # The model's stop strings. A request's own take their place only after the thinking.
    own_stops: tuple[str, ...] = ()
    suffix: str = ""
    # Tokens to go before the prompt. If given, even empty, the reply carries the longer list.
    context: list[int] | None = None
    tools: tuple[Json, ...] = ()
    # The only tools that may be called, if not all of them.
    callable_tools: tuple[str, ...] | None = None
    must_call: bool = False
    one_call: bool = False
    think: Think = None
    # More variables for a Jinja template.
    template_variables: Json = field(default_factory=dict)
    # A JSON schema, or what `grammar_format` gives.
    schema: Json | None = None
    options: Options = field(default_factory=Options)
    logit_bias: dict[int, float] = field(default_factory=dict)
    # Neither an end token nor a stop string ends the reply within this many tokens.
    min_tokens: int = 0
    # Whether the reply goes on past the model's own end tokens and stop strings.
    ignore_eos: bool = False
    # How many alternatives to report with each token's log-probability, if that is wanted at all.
    top_logprobs: int | None = None
    # True cuts a prompt that is too long, and False refuses it. With None, old turns may leave a
    # context that somebody chose, and nothing else is cut.
    truncate: bool | None = None
    shift: bool = False
    cache_scope: CacheScope = CacheScope()
    # A lower one goes first.
    priority: int = 0
    render_only: bool = False
    # Whether `Started` is to hold the prompt.
    shows_prompt: bool = False


class EmbedRequest(Struct, frozen=True, tag=True):
    texts: list[str]
    options: Options = field(default_factory=Options)
    # True cuts a text that is too long, False refuses it, and None reads all of it in windows.
    truncate: bool | None = None
    # With one, each text is read after it, and each vector is a reranker's one logit.
    query: str | None = None
    cache_scope: CacheScope = CacheScope()
    priority: int = 0


class Tokenize(Struct, frozen=True, tag=True):
    text: str
    add_special: bool = False


class Detokenize(Struct, frozen=True, tag=True):
    tokens: list[int]


Job = Request | EmbedRequest | Tokenize | Detokenize


class Started(Struct, frozen=True, tag=True):
    """The request is sound, and queued."""

    prompt_tokens: int
    prompt_text: str | None = None
    # Each token, with its text.
    prompt_pieces: tuple[tuple[int, str], ...] = ()


class Timed(Struct, frozen=True, tag=True):
    """A job's phases, which come just before its last event."""

    phases: list[Phase]


class Logprob(Struct, frozen=True):
    piece: bytes
    logprob: float
    top_logprobs: tuple["Logprob", ...] = ()

    @property
    def token(self) -> str:
        return self.piece.decode(errors="replace")


class Delta(Struct, tag=True, omit_defaults=True):
    text: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    # The calls again, as they are written, for the dialects that stream arguments.
    call_pieces: tuple[CallPiece, ...] = ()


def join_deltas(deltas: list[Delta]) -> Delta:
    return Delta(
        "".join(delta.text for delta in deltas),
        "".join(delta.thinking for delta in deltas),
        tuple(call for delta in deltas for call in delta.tool_calls),
        tuple(entry for delta in deltas for entry in delta.logprobs),
        tuple(piece for delta in deltas for piece in delta.call_pieces),
    )


class Finished(Struct, frozen=True, kw_only=True, tag=True):
    reason: Literal["stop", "length"]
    is_context_full: bool = False
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    truncated_tokens: int
    output_tokens: int
    # Those of the output that came before the answer began.
    thinking_tokens: int
    # Tokens that were drafted ahead, and those of them that were right.
    draft_tokens: int
    accepted_tokens: int
    prompt_ns: int
    output_ns: int
    context: list[int]
    warnings: list[str]


class Embedded(Struct, frozen=True, tag=True):
    # As the model gives them, not yet of unit length. They are the bytes of little-endian 32-bit
    # floats, since millions of Python's floats would hold up other requests on their way.
    vectors: list[bytes]
    prompt_tokens: int
    truncated_tokens: int
    warnings: list[str]


class Tokenized(Struct, frozen=True, tag=True):
    """The answer to `Tokenize`, `Detokenize` and a request that only renders."""

    text: str
    tokens: list[int]


class Failed(Struct, frozen=True, tag=True):
    message: str
    code: str

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        if isinstance(error := out_of_files(error) or error, WherryError):
            return cls(_within_reason(str(error)), error.code)
        message = f"internal error ({error!r}); please report it, with the server's log"
        return cls(message, WherryError.code)

    def error(self) -> WherryError:
        return error_with_code(self.code, self.message)


def _within_reason(message: str) -> str:
    """An error may quote a value of any length. The cause comes first, and the remedy last."""
    # The name of a file need not be UTF-8.
    message, half = message.encode(errors="backslashreplace").decode(), _LONGEST_ERROR // 2
    return f"{message[:half]} [...] {message[-half:]}" if len(message) > _LONGEST_ERROR else message


Event = Started | Delta | Timed | Finished | Embedded | Tokenized | Failed


def is_last(event: Event) -> bool:
    return not isinstance(event, Started | Delta | Timed)
