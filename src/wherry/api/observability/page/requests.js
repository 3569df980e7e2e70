// The list of requests, each of which opens to its waterfall.
import { $, legendItem, make, swatch, time } from "./elements.js";

const PHASES = {
  load: "#a371f7", queue: "#c69026", tower: "#3fb950", prefill: "#e8833a", decode: "#2f81f7", "other requests": "#e5534b",
};
const SHOWN_ENDED = 20, SHOWN_FAILED = 5;
const rows = new Map();
const hasFailed = (trace) => trace.status >= 400 && trace.status !== 499;
const endOf = (trace) => Date.parse(trace.created_at) + trace.total_duration / 1e6;

// All that run come first. Traffic does not push out the latest failures as soon as the others.
export function showRequests(traces) {
  const running = traces.filter((trace) => !trace.status).reverse();
  const ended = traces.filter((trace) => trace.status).sort((a, b) => endOf(b) - endOf(a));
  const failed = ended.filter(hasFailed).slice(0, SHOWN_FAILED);
  const isKept = (row) => row && (row.open || row.contains(document.activeElement));
  const shown = [...running, ...ended.filter((trace, n) => n < SHOWN_ENDED || failed.includes(trace) || isKept(rows.get(trace.id)))];
  $("no-requests").hidden = shown.length > 0;
  const ids = new Set(shown.map((trace) => trace.id));
  for (const [id, row] of rows) {
    if (ids.has(id)) continue;
    row.style.order = shown.length;
    if (!isKept(row) || row.className === "running") {
      row.remove();
      rows.delete(id);
    }
  }
  // A row that is moved in the document loses the focus, so only its order changes.
  for (const [n, trace] of [...shown.entries()].reverse()) {
    if (!rows.has(trace.id)) {
      rows.set(trace.id, make("details", "running", make("summary", ""), make("div", "")));
      $("requests").prepend(rows.get(trace.id));
    }
    const row = rows.get(trace.id);
    row.style.order = n;
    if (row.className === "running") fillRow(row, trace);
    if (trace.status) row.className = "";
  }
}

function bar(total, start, parts) {
  const element = make("span", "bar", ...parts.map(([colour, duration]) => {
    const part = swatch(colour ?? "var(--cached)");
    part.style.width = `${100 * duration / total}%`;
    return part;
  }));
  element.firstChild?.style.setProperty("margin-left", `${100 * start / total}%`);
  return element;
}

function outcomeOf(trace) {
  if (hasFailed(trace)) return [make("span", "error", `${trace.status}: ${trace.cause ?? "failed"}`)];
  const parts = [
    !trace.status && "under way",
    trace.status === 499 && "the client left",
    trace.prompt_tokens && `${trace.prompt_tokens} in${trace.cached_tokens ? ` (${trace.cached_tokens} cached)` : ""}`,
    trace.output_tokens && `${trace.output_tokens} out`,
    trace.first_token_duration && `first after ${time(trace.first_token_duration)}`,
    trace.tokens_per_second && `${trace.tokens_per_second.toFixed(trace.tokens_per_second < 100 ? 1 : 0)} tokens/s`,
  ];
  const warning = trace.truncated_tokens ? `${trace.truncated_tokens} tokens of the prompt were cut` : trace.warnings?.[0].split(";")[0];
  return [parts.filter(Boolean).join(" · ") || trace.path, ...warning ? [make("span", "warning", warning)] : []];
}

function fillRow(row, trace) {
  const total = trace.total_duration;
  const colourOf = (child, phase) => PHASES[child.name] ?? PHASES[phase.name];
  const leaves = trace.phases.flatMap((phase) => (phase.children.length ? phase.children : [phase])
    .map((child) => [colourOf(child, phase), child.duration]));
  row.firstChild.replaceChildren(
    make("span", "quiet", new Date(trace.created_at).toLocaleTimeString()),
    make("span", "", trace.model || "no model"),
    make("span", "quiet outcome", ...outcomeOf(trace)),
    make("span", "time", time(total)),
    bar(total, 0, leaves),
  );
  const lines = [];
  const draw = (phases, start, parent) => {
    for (const phase of phases) {
      lines.push(make(
        "div", parent ? "phase child" : "phase",
        make("span", "", phase.name), make("span", "quiet", factsOf(phase.facts)), make("span", "time", time(phase.duration)),
        bar(total, start, [[colourOf(phase, parent ?? phase), phase.duration]]),
      ));
      draw(phase.children, start, phase);
      start += phase.duration;
    }
  };
  draw(trace.phases, 0, null);
  const warnings = (trace.warnings ?? []).map((warning) => make("p", "warning", warning));
  row.lastChild.replaceChildren(...lines, ...warnings, make("p", "quiet", `${trace.path} · wherry trace ${trace.id}`));
}

function factsOf({ steps, batch_sizes: sizes, preemptions, draft_tokens: drafts, accepted_tokens: accepted }) {
  if (!steps?.count) return "";
  return [
    `${steps.count} step${steps.count > 1 ? "s" : ""}, batch up to ${Math.max(...Object.keys(sizes))}`,
    drafts && `${accepted} of ${drafts} draft tokens accepted`,
    preemptions && `preempted ${preemptions}×`,
  ].filter(Boolean).join(", ");
}

$("phases").append(...Object.entries(PHASES).map(([name, colour]) => legendItem(colour, name)), legendItem("var(--cached)", "the rest"));
