"""Models as text: the tables of `list` and `ps`, and the summary of `show`."""

from wherry.cli.client import Json
from wherry.cli.terminal import relative_time, table
from wherry.units import format_size

PARTS = ("license", "modelfile", "parameters", "system", "template")
MEMORY_KINDS = ("weights", "cache", "workspace", "runtime")


def stored_table(models: list[Json], prefix: str) -> str:
    rows = [(*_identity(m), relative_time(m["modified_at"])) for m in _matching(models, prefix)]
    return table([("NAME", "ID", "SIZE", "MODIFIED"), *rows])


def loaded_table(models: list[Json], prefix: str, verbose: bool = False) -> str:
    rows = [
        (*_identity(m), _processor(m), m.get("context_length", ""), relative_time(m["expires_at"]))
        for m in _matching(models, prefix)
    ]
    listed = table([("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"), *rows])
    if not verbose:
        return listed
    processes = (m | copy for m in _matching(models, prefix) for copy in m.get("replicas", [{}]))
    return "\n\n".join([listed, *map(_inside, processes)])


def _inside(model: Json) -> str:
    title, pages = model["name"], model.get("pages", {})
    if "replica" in model:
        title += f", replica {model['replica']} on {model['node']}"
    if "memory" not in model:
        return f"{title}: its process gives no details"
    rows = [
        (name, *(format_size(sizes.get(kind, 0)) for kind in MEMORY_KINDS))
        for name, sizes in model["memory"].items()
    ]
    return (
        f"{title}: process {model['pid']}, {model['threads']} threads, "
        f"{model['running']} running, {model['waiting']} waiting\n"
        f"{table([('DEVICE', *map(str.upper, MEMORY_KINDS)), *rows], '  ')}\n"
        f"  Of its {format_size(pages['total'])} of cache, requests hold "
        f"{format_size(sum(pages['requests'].values()) + pages['shared'])}, and "
        f"{format_size(pages['cached'])} is kept for later ones."
    )


def summary(shown: Json, verbose: bool = False) -> str:
    info, details = shown.get("model_info", {}), shown["details"]
    family = info.get("general.architecture", details["family"])
    facts = {
        "architecture": family,
        "parameters": details["parameter_size"],
        "context length": info.get(f"{family}.context_length"),
        "embedding length": info.get(f"{family}.embedding_length"),
        "quantization": details["quantization_level"],
        "requires": shown.get("requires"),
    }
    sections: dict[str, list[tuple[object, ...]]] = {
        "Model": [(name, value) for name, value in facts.items() if value],
        "Capabilities": [(name,) for name in shown.get("capabilities", [])],
        "Parameters": [
            tuple(line.split(None, 1)) for line in shown.get("parameters", "").splitlines()
        ],
        "Metadata": [(key, _brief(value)) for key, value in info.items() if verbose],
        "Tensors": [
            (t["name"], t["type"], t["shape"]) for t in shown.get("tensors", []) if verbose
        ],
        "System": _first_lines(shown.get("system", "")),
        "License": _first_lines(shown.get("license", "")),
    }
    return "\n".join(
        f"  {title}\n{table(rows, '    ')}\n" for title, rows in sections.items() if rows
    )


def _matching(models: list[Json], prefix: str) -> list[Json]:
    return [model for model in models if model["name"].lower().startswith(prefix.lower())]


def _identity(model: Json) -> tuple[str, str, str]:
    return model["name"], model["digest"][:12], format_size(model["size"])


def _processor(model: Json) -> str:
    gpu = round(100 * model.get("size_vram", 0) / max(1, model["size"]))
    return {0: "100% CPU", 100: "100% GPU"}.get(gpu, f"{100 - gpu}%/{gpu}% CPU/GPU")


def _brief(value: object) -> object:
    if isinstance(value, list) and len(value) > 3:
        return f"{str(value[:3])[:-1]}, and {len(value) - 3} more]"
    return value


def _first_lines(text: str) -> list[tuple[object, ...]]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return [(line,) for line in lines[:2] + ["..."] * (len(lines) > 2)]
