"""A benchmark's results as a table and as a chart."""

from xml.sax.saxutils import escape

from wherry.cli.client import Json
from wherry.cli.terminal import table

# For each figure: its heading, what to multiply it by, and how to write it.
_COLUMNS = {
    "first_token_s": ("FIRST TOKEN", 1, "{:.2f} s"),
    "gap_p50_s": ("GAP P50", 1e3, "{:.0f} ms"),
    "gap_p99_s": ("GAP P99", 1e3, "{:.0f} ms"),
    "decode_tokens_per_s": ("EACH", 1, "{:.1f}/s"),
    "total_tokens_per_s": ("TOTAL", 1, "{:.1f}/s"),
    "wall_s": ("WALL", 1, "{:.1f} s"),
    "scaling": ("SCALING", 1, "{:.2f}x"),
}
_PANELS = {
    "total_tokens_per_s": "Tokens a second, all requests together",
    "first_token_s": "Time to the first token",
    "gap_p99_s": "Gap between tokens, 99th percentile",
}
_COLOURS = ("#1f6feb", "#d97706", "#15803d", "#9333ea", "#be123c", "#57534e")
_ROW, _LABELS, _BARS, _VALUES = 22, 300, 380, 90


def _cell(row: Json, name: str) -> str:
    _, factor, pattern = _COLUMNS[name]
    return "-" if row[name] is None else pattern.format(row[name] * factor)


def as_text(results: Json) -> str:
    servers = results["servers"]
    rows = [
        (server["label"], row["parallel"], *(_cell(row, name) for name in _COLUMNS))
        for server in servers
        for row in server["loads"]
    ]
    lines = [table([("SERVER", "N", *(heading for heading, _, _ in _COLUMNS.values())), *rows])]
    for server in servers:
        if (pause := server.get("beside_long_prompt")) and pause["longest_gap_s"]:
            lines.append(
                f"{server['label']}: beside a long prompt, a stream's usual gap of "
                f"{pause['usual_gap_s'] * 1e3:.0f} ms became {pause['median_gap_s'] * 1e3:.0f} ms, "
                f"and at most {pause['longest_gap_s'] * 1e3:.0f} ms"
            )
        if limits := server.get("limits"):
            lines.append(
                f"{server['label']}: decoding reads {_share(limits, 'decode', 'bytes')} GB/s"
            )
            lines.append(
                f"{server['label']}: a prompt does {_share(limits, 'prompt', 'multiply_adds')} "
                "billion multiply-adds a second"
            )
    return "\n".join(lines)


def _share(limits: Json, phase: str, unit: str) -> str:
    used, most = limits[f"{phase}_{unit}_per_s"] / 1e9, limits[f"most_{unit}_per_s"] / 1e9
    return f"{used:.1f}, or {used / most:.0%}, of this machine's {most:.1f}"


def as_svg(results: Json) -> str:
    rows = [(row, n, s["label"]) for n, s in enumerate(results["servers"]) for row in s["loads"]]
    rows.sort(key=lambda entry: entry[0]["parallel"])
    shapes, y = [_text(10, _ROW, results["model"], 'font-size="16"')], _ROW
    for name, title in _PANELS.items():
        y += 2 * _ROW
        shapes.append(_text(10, y, title, 'font-weight="bold"'))
        longest = max(row[name] or 0 for row, _, _ in rows) or 1
        for row, index, label in rows:
            y, length = y + _ROW, round((row[name] or 0) / longest * _BARS)
            colour = _COLOURS[index % len(_COLOURS)]
            shapes += [
                _text(_LABELS - 8, y, f"{label}, N={row['parallel']}", 'text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y - 13}" width="{length}" height="16" fill="{colour}"/>',
                _text(_LABELS + length + 6, y, _cell(row, name)),
            ]
    size = f'width="{_LABELS + _BARS + _VALUES}" height="{y + _ROW}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
