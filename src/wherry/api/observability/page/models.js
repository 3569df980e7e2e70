// The loaded models: a card for each process, with its memory and its cache.
import { $, legendItem, make, size, span, sum, swatch } from "./elements.js";

const CELLS = 40 * 5, LISTED_REQUESTS = 8, FOREVER_SECONDS = 20 * 365 * 86400;
const HUES = ["#2f81f7", "#e8833a", "#2da44e", "#a371f7", "#e5534b", "#1aa5a5", "#c69026", "#db61a2"];
const hues = new Map();

// Models that share their weights share a process, whose memory and counts each of them reports.
export function processesOf(models) {
  const copies = models.flatMap((model) => model.replicas?.map((own) => ({ name: model.name, ...own })) ?? model);
  const found = new Map();
  for (const copy of copies) {
    const key = `${copy.node} ${copy.pid}`;
    found.set(key, { ...copy, key, models: [...found.get(key)?.models ?? [], copy] });
  }
  return [...found.values()];
}

export function showModels(processes, traces, serversTime) {
  const running = processes.flatMap((process) => Object.keys(process.pages?.requests ?? {}));
  for (const id of hues.keys()) if (!running.includes(id)) hues.delete(id);
  for (const id of running.filter((id) => !hues.has(id))) {
    hues.set(id, HUES.find((hue) => ![...hues.values()].includes(hue)) ?? HUES[hues.size % HUES.length]);
  }
  const busy = new Set(traces.filter((trace) => !trace.status).map((trace) => trace.model));
  const cards = processes.map((process) => card(process, busy, serversTime));
  $("models").replaceChildren(...cards.length ? cards : [make("p", "quiet", "None is loaded. A request loads its model.")]);
  $("memory").textContent = cards.length ? `· ${size(sum(processes.map((process) => process.size)))} in all` : "";
}

function card(process, busy, serversTime) {
  const names = process.models.flatMap((model) => [
    make("h3", "", model.name),
    make("p", "quiet until", `context ${model.context_length} · ${until(model, busy.has(model.name), serversTime)}`),
  ]);
  const gpu = Math.round(100 * process.size_vram / process.size), count = process.models.length;
  const facts = [size(process.size) + (count > 1 ? `, shared by these ${count}` : ""), gpu ? `${gpu}% GPU` : `CPU, ${process.threads} threads`];
  if (process.node) facts.unshift(`replica ${process.replica} on ${process.node}`);
  if (process.pages) facts.push(`${process.running} running`, `${process.waiting} waiting`);
  const parts = process.pages ? board(process.pages) : [make("p", "error", "Its process does not answer.")];
  return make("article", "", ...names, make("p", "", facts.join(" · ")), ...parts);
}

function until(model, isBusy, serversTime) {
  const seconds = (Date.parse(model.expires_at) - serversTime) / 1000;
  if (seconds > FOREVER_SECONDS) return "stays loaded";
  if (isBusy) return seconds < 1 ? "unloads when its requests end" : `unloads ${span(seconds)} after its requests end`;
  return `unloads in ${span(seconds)}`;
}

// The grid is all that the cache could have now, so that it looks as full as it is.
function board(pages) {
  const requests = Object.entries(pages.requests).map(([id, bytes]) => [hues.get(id), id.slice(0, 8), bytes]);
  const others = requests.splice(LISTED_REQUESTS);
  const held = [["var(--shared)", "shared by requests", pages.shared], ...requests];
  if (others.length) held.push(["var(--accent)", `${others.length} more`, sum(others.map((kind) => kind[2]))]);
  const kinds = [...held, ["var(--cached)", "kept for later", pages.cached]];
  const [inUse, used] = [held, kinds].map((some) => sum(some.map((kind) => kind[2])));
  const total = Math.max(1, pages.total, used), cells = [];
  kinds.push(["var(--free)", "free", total - used]);
  let reached = 0;
  for (const [colour, , bytes] of kinds) {
    reached += bytes;
    while (cells.length < Math.ceil(CELLS * reached / total)) cells.push(colour);
  }
  const grid = make("div", "board", ...cells.map(swatch));
  grid.setAttribute("aria-hidden", "true");
  const share = (bytes) => `${bytes && bytes < total / 100 ? "under 1" : Math.round(100 * bytes / total)}%`;
  return [
    grid,
    make("ul", "legend", ...kinds.filter((kind) => kind[2]).map(([colour, name, bytes]) => legendItem(colour, `${name} ${size(bytes)}`))),
    make("p", "quiet fullness", `Requests hold ${share(inUse)} of the ${size(total)} that its cache could have. Other models draw on the same free memory.`),
  ];
}
