"""The context that one request gets, and what its caller can do about its size."""

from typing import Literal, NamedTuple

from wherry.errors import MAY_CUT, TOO_LONG, RequestError
from wherry.protocol.options import Options

_REMEDIES = {
    "num_ctx": "raise num_ctx",
    "model": "choose a model with a longer context",
    "memory": "free some memory, such as by stopping other models",
}


class Context(NamedTuple):
    tokens: int
    # Whether somebody set just this length, so that it is a window which old turns may leave.
    is_chosen: bool = True
    bound_by: Literal["num_ctx", "model", "memory"] = "num_ctx"

    @classmethod
    def of(cls, options: Options, trained: int, in_memory: int, default: int | None) -> "Context":
        """`default` is the length that the settings give in place of `num_ctx`."""
        chosen = options.num_ctx or default
        if chosen and chosen < in_memory:
            return cls(chosen)
        return cls(in_memory, chosen == in_memory, "model" if in_memory == trained else "memory")

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.bound_by]

    def warnings(self, options: Options) -> list[str]:
        if options.num_ctx <= self.tokens:
            return []
        limit = "the model was trained for" if self.bound_by == "model" else "memory holds"
        return [f"num_ctx was lowered from {options.num_ctx} to the {self.tokens} that {limit}"]

    def too_long(self, thing: str, length: int, *, may_cut: bool) -> RequestError:
        """Claude Code and LiteLLM each look for a part of these very words."""
        return RequestError(
            f"the {thing} is too long: {length} tokens > {self.tokens}, as this model's {TOO_LONG} "
            f"is {self.tokens} tokens; shorten it, or {self.remedy}{MAY_CUT * may_cut}"
        )
