"""`wherry plan`: the memory and the speed to expect of a model."""

import math

from wherry.cli.chat_client import warn_of
from wherry.cli.client import Json, any_server
from wherry.cli.describe import MEMORY_KINDS
from wherry.cli.terminal import say, table
from wherry.config import EngineConfig
from wherry.errors import RequestError
from wherry.system.files import as_path
from wherry.units import format_size, parse_size

# The parts of the measured limits that the processor's kernels reach, on the machines measured.
_REACHED = {"bytes": 0.85, "operations": 0.4}
# What a step takes besides, for each of its ops: threads meeting, small rows, and Python.
_OP_SECONDS = 7e-6


def plan(model: str, context: int, parallel: int, vram: tuple[str, ...]) -> None:
    request = {
        "num_ctx": context,
        "parallel": parallel,
        "vram": list(map(parse_size, vram)) or None,
    }
    with any_server() as client:
        found = _of_file(model, request) or client.call(
            "POST", "/api/plan", {"model": model} | request
        )
        say(_memory(found))
        if tower := found.get("tower"):
            size, (width, height) = tower["weights"] + tower["workspace"], tower["picture"]
            say(
                f"The first picture loads the vision tower on {tower['device']}: "
                f"{format_size(size)} more, and {tower['tokens']} tokens, at {width} by {height}."
            )
        say(_speed(found, client.call("GET", "/api/limits")["devices"], is_described=bool(vram)))
    warn_of(found)


def _of_file(model: str, request: Json) -> Json | None:
    """A file is read where it lies, since importing it would copy it."""
    if not (path := as_path(model)):
        return None
    from wherry.runner.model_spec import ModelSpec
    from wherry.runner.planning import PlanRequest, make_plan
    from wherry.store.local import model_files

    if not (spec := ModelSpec.of_files(model_files(path), str(path), EngineConfig.from_env())):
        raise RequestError(f"{path} is not one GGUF file; import it with wherry create first")
    return make_plan(spec, PlanRequest(**request))


def _memory(found: Json) -> str:
    rows: list[tuple[object, ...]] = [("DEVICE", "LAYERS", *map(str.upper, MEMORY_KINDS), "TOTAL")]
    for name, device in found["devices"].items():
        sizes = [device[kind] for kind in MEMORY_KINDS]
        rows.append((name, device["layers"], *map(format_size, (*sizes, sum(sizes)))))
    held, wanted = found["full_contexts"], found["parallel"]
    return (
        f"{table(rows)}\n\n"
        f"That is with {min(held, wanted)} at once of the {held} contexts of {found['context']} "
        "tokens that the cache can hold.\n"
        f"The longest context that fits is {found['longest_context']} tokens, of the "
        f"{found['trained_context']} that the model was trained for."
    )


def _speed(found: Json, limits: Json, is_described: bool) -> str:
    used = {name: device for name, device in found["devices"].items() if device["weights"]}
    known = {n: d for n, d in used.items() if n == "cpu" or (n in limits and not is_described)}
    if not known:
        return "The speed depends on the GPU's memory bandwidth; plan on a machine that has it."

    def rate(phase: str) -> float:
        return 1 / sum(
            _seconds(device[phase], limits[name], name) for name, device in known.items()
        )

    each, count = rate("decode_step"), found["parallel"]
    together = f", or {each * count:.0f} for all {count}" if count > 1 else ""
    return (
        f"Expect {'about' if set(used) == {'cpu'} else 'at most'} {rate('prompt_token'):.0f} "
        f"tokens a second for a prompt, and {each:.1f} for a reply{together}, 512 tokens deep."
    )


def _seconds(effort: Json, limits: Json, device: str) -> float:
    shares = _REACHED if device == "cpu" else dict.fromkeys(_REACHED, 1.0)
    times = (effort[kind] / (share * limits[f"{kind}_per_s"]) for kind, share in shares.items())
    # Reading and arithmetic overlap, but not wholly.
    busy = math.cbrt(sum(seconds**3 for seconds in times))
    return busy + _OP_SECONDS * int(effort.get("ops", 0)) * (device == "cpu")
