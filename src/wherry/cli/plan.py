"""`wherry plan`: the memory and the speed to expect of a model."""

import math

from wherry.cli.chat_client import warn_of
from wherry.cli.client import Client, Json, any_server
from wherry.cli.describe import MEMORY_KINDS
from wherry.cli.terminal import note, say, table
from wherry.config import EngineConfig
from wherry.errors import NoRoomError, NotFoundError, RequestError
from wherry.system.files import as_path
from wherry.units import format_size, parse_size

# The parts of the measured limits that the processor's kernels reach, on the machines measured.
_REACHED = {"bytes": 0.85, "operations": 0.55}
# The limit is that of bytes. A product of floats takes this much longer.
_FLOAT_PENALTY = 1.2
# What a step takes besides, for each of its ops: threads meeting, small rows, and Python.
_OP_SECONDS = 7e-6


def plan(model: str, context: int, parallel: int, vram: tuple[str, ...], insecure: bool) -> None:
    request = {
        "num_ctx": context,
        "parallel": parallel,
        "vram": list(map(parse_size, vram)) or None,
    }
    with any_server() as client:
        found = _of_file(model, request) or _of_name(client, {"model": model} | request, insecure)
        if "devices" in found:
            say(_memory(found))
            if tower := found.get("tower"):
                size, (width, height) = tower["weights"] + tower["workspace"], tower["picture"]
                say(
                    f"The first picture loads the vision tower on {tower['device']}: "
                    f"{format_size(size)} more, and {tower['tokens']} tokens, "
                    f"at {width} by {height}."
                )
            limits = client.call("GET", "/api/limits")["devices"]
            say(_speed(found, limits, is_described=bool(vram)))
    if "quantizations" in found:
        say("\n" * ("devices" in found) + _quantizations(found))
    if "devices" not in found:
        raise NoRoomError(found["warnings"][0])
    warn_of(found)


def _of_file(model: str, request: Json) -> Json | None:
    """A file is read where it lies, since importing it would copy it."""
    if not (path := as_path(model)):
        return None
    from wherry.runner.model_spec import ModelSpec
    from wherry.runner.planning import Planner, PlanRequest
    from wherry.store.local import model_files

    if not (spec := ModelSpec.of_files(model_files(path), str(path), EngineConfig.from_env())):
        raise RequestError(f"{path} is not one GGUF file; import it with wherry create first")
    return Planner(spec.config, PlanRequest(**request)).of_spec(spec)


def _of_name(client: Client, request: Json, insecure: bool) -> Json:
    try:
        return client.call("POST", "/api/plan", request)
    except NotFoundError:
        note(f"{request['model']} is not stored, so its header is read from its registry")
        return client.call("POST", "/api/plan", request | {"remote": True, "insecure": insecure})


def _quantizations(found: Json) -> str:
    marks = {"quantization": "planned above", "best": "the best that fits"}
    marks |= {} if "devices" in found else {"quantization": "does not fit"}
    rows: list[tuple[object, ...]] = [("QUANTIZATION", "SIZE", "")]
    for each in found["quantizations"]:
        remarks = (mark for key, mark in marks.items() if found[key] == each["tag"])
        rows.append((each["tag"], format_size(each["size"]), "; ".join(remarks)))
    best = f"{found['model'].rpartition(':')[0]}:{found['best']}"
    advice = f"To get it: wherry pull {best}" if found["best"] else "None fits with that context."
    return f"{table(rows)}\n\n{advice}"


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

    (prefill, each), count = expected_rates(known, limits), found["parallel"]
    together = f", or {each * count:.0f} for all {count}" if count > 1 else ""
    return (
        f"Expect {'about' if set(used) == {'cpu'} else 'at most'} {prefill:.0f} "
        f"tokens a second for a prompt, and {each:.1f} for a reply{together}, 512 tokens deep."
    )


def expected_rates(devices: Json, limits: Json) -> list[float]:
    """Tokens a second, of a prompt and of each reply."""
    return [
        1 / sum(_seconds(device[phase], limits[name], name) for name, device in devices.items())
        for phase in ("prompt_token", "decode_step")
    ]


def _seconds(effort: Json, limits: Json, device: str) -> float:
    shares = _REACHED if device == "cpu" else dict.fromkeys(_REACHED, 1.0)
    if device == "cpu":
        more = _FLOAT_PENALTY * effort.get("float_operations", 0)
        effort = effort | {"operations": effort["operations"] + more}
    times = (effort[kind] / (share * limits[f"{kind}_per_s"]) for kind, share in shares.items())
    # Reading and arithmetic overlap, but not wholly.
    busy = math.cbrt(sum(seconds**3 for seconds in times))
    return busy + _OP_SECONDS * int(effort.get("ops", 0)) * (device == "cpu")
