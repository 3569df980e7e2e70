"""Turns each kind of job into sequences for the engine."""

from collections.abc import Set
from dataclasses import replace

from wherry.config import EngineConfig
from wherry.engine.generation import Constraint, Generation, StopCriteria
from wherry.engine.prompt_scores import PromptScores
from wherry.engine.sampler import Sampler
from wherry.engine.sequence import Sequence
from wherry.errors import RequestError
from wherry.graph.graph import Graph
from wherry.protocol.messages import (
    Delta,
    Detokenize,
    EmbedRequest,
    Job,
    Request,
    Started,
    Tokenize,
    Tokenized,
)
from wherry.protocol.options import Options
from wherry.protocol.step import MAX_DRAFT_TOKENS, PAGE_TOKENS
from wherry.runner.encoding import encodings
from wherry.runner.output_processor import OutputProcessor, Sink
from wherry.text.constraints.grammars import Grammars
from wherry.text.constraints.thinking_budget import ThinkingBudget
from wherry.text.context import Context
from wherry.text.formats import build_template
from wherry.text.output import OutputStream
from wherry.text.pictures import PromptPictures
from wherry.text.prompt import Prompt, PromptMaker, tokens_to_keep
from wherry.text.reply.parser import ReplyFormat
from wherry.text.template import Features
from wherry.text.tokenizer import Tokenizer
from wherry.weights.metadata import Metadata

# With no num_predict, a model that never ends its reply is stopped after this many contexts.
_MOST_CONTEXTS = 10
# The choices of a question part about this far from their ends, so recurrent state is saved there.
_CHOICE_TOKENS = (32, 64)


class InputProcessor:
    """Turns jobs into sequences. Its methods may be called from any thread."""

    def __init__(self, metadata: Metadata, graph: Graph, config: EngineConfig) -> None:
        self._tokenizer = Tokenizer(metadata, graph.vocabulary_size, config.cache_folder)
        self._prompts = PromptMaker(self._tokenizer)
        self._graph = graph
        self._default_context = config.context_length
        self._grammars = Grammars(self._tokenizer)

    def sequences(
        self, job: Job, sink: Sink, in_memory: int, pictures: PromptPictures | None = None
    ) -> list[Sequence]:
        """A job's sequences, of up to `in_memory` tokens. A job that needs none is answered."""
        tokenizer = self._tokenizer
        match job:
            case Request():
                return self._generate(job, self._context(job.options, in_memory), sink, pictures)
            case EmbedRequest():
                assert self._graph.pooling, "the model's spec admits only jobs that it can do"
                context = self._context(job.options, in_memory)
                return encodings(job, tokenizer, self._graph, context, sink)
            case Tokenize():
                tokens = tokenizer.encode(job.text)
                if job.add_special:
                    tokens = tokenizer.with_start(tokens) + tokenizer.closing
                sink(Tokenized(job.text, tokens))
            case Detokenize():
                sink(Tokenized(tokenizer.decode(job.tokens), job.tokens))
        return []

    def _generate(
        self, request: Request, context: Context, sink: Sink, pictures: PromptPictures | None
    ) -> list[Sequence]:
        options, tokenizer = request.options, self._tokenizer
        tokenizer.check(request.logit_bias)
        template = build_template(request.template) if request.template else None
        prompt = self._prompts.make(
            request, template if request.raw is None else None, context, pictures
        )
        if request.render_only:
            sink(Tokenized(prompt.text, prompt.tokens))
            return []
        reply_format = _reply_format(request, prompt, template.features if template else Features())
        grammar, check = self._grammars.for_request(request, reply_format)
        if grammar and (request.min_tokens or request.ignore_eos):
            raise RequestError(
                "a format or a forced call decides where the reply ends; leave out min_tokens and "
                "ignore_eos"
            )
        constraint: Constraint | None = grammar
        if reply_format.thinking and options.thinking_budget >= 0:
            constraint = ThinkingBudget(options.thinking_budget, reply_format, tokenizer, grammar)
        prompt = replace(prompt, warnings=context.warnings(options) + prompt.warnings)
        answer_stops = () if options.stop == request.own_stops else options.stop
        own_stops = () if request.ignore_eos else request.own_stops
        output = OutputStream(own_stops, reply_format, answer_stops)
        stop = StopCriteria(
            set() if request.ignore_eos else tokenizer.vocabulary.end_tokens,
            options.num_predict if options.num_predict >= 0 else _MOST_CONTEXTS * context.tokens,
            context.tokens,
            tokens_to_keep(request, prompt, context.tokens) if request.shift else None,
            options.draft_num_predict if options.draft_num_predict >= 0 else MAX_DRAFT_TOKENS,
            request.min_tokens,
        )
        listener = OutputProcessor(tokenizer, prompt, context, output, check, sink, request)
        generation = Generation(
            prompt.input,
            stop,
            Sampler(options, request.logit_bias, tokenizer.vocabulary.suppressed),
            listener,
            constraint,
            request.top_logprobs,
        )
        generation.checkpoints = _checkpoints(prompt.tokens, tokenizer.vocabulary.end_tokens)
        started = Started(len(prompt.tokens))
        if request.shows_prompt:
            pieces = (tokenizer.vocabulary.piece(n).decode(errors="replace") for n in prompt.tokens)
            started = Started(
                len(prompt.tokens), prompt.text, tuple(zip(prompt.tokens, pieces, strict=True))
            )
        sink(started)
        if request.echo:
            sink(Delta(prompt.text))
        if request.echo and request.top_logprobs is not None:
            generation.prompt_scores = PromptScores(prompt.tokens, request.top_logprobs)
            generation.checkpoints |= {len(prompt.tokens) - n for n in _CHOICE_TOKENS}
            listener.on_prompt_scores(generation.prompt_scores)
        return [generation]

    def _context(self, options: Options, in_memory: int) -> Context:
        trained = self._graph.context_length
        return Context.of(options, trained, in_memory, self._default_context)


def _checkpoints(prompt: list[int], end_tokens: Set[int]) -> set[int]:
    """The places where other prompts will likely part from this: after its first and last message.

    Templates rewrite the start of a reply once it is history, so the prompt's own end would not do.
    """
    ends = [at + 1 for at, token in enumerate(prompt[:-1]) if token in end_tokens]
    last = ends[-1] if ends and len(prompt) - ends[-1] < 2 * PAGE_TOKENS else len(prompt) - 1
    return {*ends[:1], last}


def _reply_format(request: Request, prompt: Prompt, features: Features) -> ReplyFormat:
    thinking, allowed = features.thinking if request.think else None, request.callable_tools
    functions = (tool["function"] for tool in request.tools)
    return ReplyFormat(
        thinking,
        bool(thinking and thinking.opened_by(prompt.text)),
        features.channels,
        features.calls if request.tools else None,
        {
            function["name"]: function.get("parameters") or {}
            for function in functions
            if allowed is None or function["name"] in allowed
        },
        request.one_call,
    )
