"""The options that only a load can meet, and the warnings for those that it has not."""

from msgspec.structs import replace

from wherry.protocol.options import Options
from wherry.runner.protocol import Loaded

# With the least value of each that asks for something.
_SET_AT_LOAD = {"num_thread": 1, "num_gpu": 0, "main_gpu": 0}


def unmet_options(asked: Options, at_load: Options, loaded: Loaded) -> list[str]:
    own = replace(at_load, num_thread=loaded.threads)
    return [
        name
        for name, least in _SET_AT_LOAD.items()
        if least <= getattr(asked, name) != getattr(own, name)
        and (name == "num_thread" or loaded.had_gpus)
    ]


def option_warnings(asked: Options, at_load: Options, loaded: Loaded, remedy: str) -> list[str]:
    return [
        f"option {name} was not used, since these weights are in use with another value; {remedy}"
        for name in unmet_options(asked, at_load, loaded)
    ] + [
        f"option {name} has no effect, since no GPU is in use"
        for name in ("num_gpu", "main_gpu")
        if getattr(asked, name) > 0 and not loaded.had_gpus
    ]
