// Text from the server only ever becomes text nodes.
const POLL_MS = 1000, DRAW_MS = 50, HISTORY = 60, CELLS = 48 * 8, SHOWN_REQUESTS = 20;
const HUES = ["#2f81f7", "#e8833a", "#2da44e", "#a371f7", "#e5534b", "#1aa5a5", "#c69026", "#db61a2"];
const PHASES = {
  load: "#a371f7", queue: "#c69026", tower: "#3fb950", prefill: "#e8833a", decode: "#2f81f7", "other requests": "#e5534b",
};
const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function swatch(colour) {
  const element = make("i", "");
  element.style.background = colour;
  return element;
}

const legendItem = (colour, text) => make("li", "", swatch(colour), text);
const time = (ns) => ns >= 1e9 ? `${(ns / 1e9).toFixed(2)} s` : `${(ns / 1e6).toFixed(ns < 1e7 ? 1 : 0)} ms`;
const size = (bytes) => bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB`;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

async function get(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error((await response.json()).error);
  return response.json();
}

// Live figures

const samples = [];
let counted = null;

function showFigures(models, traces) {
  const now = performance.now(), counts = new Map(models.filter((m) => m.pages).map((m) => [`${m.node} ${m.pid}`, m]));
  const rate = (name) => !counted ? 0 : sum([...counts].map(
    ([process, model]) => model[name] - (counted.counts.get(process)?.[name] ?? 0),
  )) / (now - counted.now) * 1000;
  const recent = traces.filter((trace) => !trace.status
    || Date.now() - Date.parse(trace.created_at) - trace.total_duration / 1e6 < HISTORY * POLL_MS);
  const answered = recent.filter((trace) => trace.output_tokens > 1);
  samples.push({
    output: rate("output_tokens"),
    prompt: rate("prompt_tokens"),
    first: median(recent.map((trace) => trace.first_token_duration).filter(Boolean)),
    gap: median(answered.map((t) => (t.total_duration - t.first_token_duration) / (t.output_tokens - 1))),
  });
  samples.splice(0, samples.length - HISTORY);
  counted = { now, counts };
  const whole = (number) => number.toFixed(0);
  $("figures").replaceChildren(
    figure("output", "tokens generated a second", whole),
    figure("prompt", "prompt tokens read a second", whole),
    figure("first", "to the first token, median", time),
    figure("gap", "between tokens, median", time),
  );
}

function figure(name, caption, format) {
  const values = samples.map((sample) => sample[name] ?? 0), top = Math.max(...values) || 1;
  const [chart, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  chart.setAttribute("viewBox", `0 -0.05 ${HISTORY - 1} 1.1`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.setAttribute("aria-hidden", "true");
  line.setAttribute("points", values.map((value, n) => `${n + HISTORY - values.length},${1 - value / top}`).join(" "));
  chart.append(line);
  const last = samples.at(-1)[name];
  return make("div", "", make("b", "", last === undefined ? "–" : format(last)), make("p", "quiet", caption), chart);
}

// Models

const hues = new Map();

function showModels(models) {
  const running = models.flatMap((model) => Object.keys(model.pages?.requests ?? {}));
  for (const id of hues.keys()) if (!running.includes(id)) hues.delete(id);
  for (const id of running.filter((id) => !hues.has(id))) {
    hues.set(id, HUES.find((hue) => ![...hues.values()].includes(hue)) ?? HUES[hues.size % HUES.length]);
  }
  $("models").replaceChildren(...models.length ? models.map(modelCard) : [make("p", "quiet", "None is loaded.")]);
}

function modelCard(model) {
  const gpu = Math.round(100 * model.size_vram / model.size);
  const facts = [size(model.size), gpu ? `${gpu}% GPU` : `CPU, ${model.threads} threads`, `context ${model.context_length}`];
  if (model.node) facts.unshift(`replica ${model.replica} on ${model.node}`);
  if (model.pages) facts.push(`${model.running} running`, `${model.waiting} waiting`);
  const parts = model.pages ? board(model.pages) : [make("p", "error", "Its process does not answer.")];
  return make("article", "", make("h3", "", model.name), make("p", "quiet", facts.join(" · ")), ...parts);
}

function board(pages) {
  const kinds = [
    ["var(--shared)", "shared", pages.shared],
    ...Object.entries(pages.requests).map(([id, bytes]) => [hues.get(id), id.slice(0, 8), bytes]),
    ["var(--cached)", "cached", pages.cached],
  ];
  // Most of a cache is often free, so a square is as few pages as show all that is not.
  const used = sum(kinds.map((kind) => kind[2]));
  const each = 2 ** Math.ceil(Math.log2(Math.max(1, used / pages.page / CELLS))), unit = each * pages.page;
  kinds.push(["var(--free)", "free", pages.total - used]);
  const cells = kinds.flatMap(([colour, , bytes]) => Array(Math.min(CELLS, Math.ceil(Math.max(0, bytes) / unit))).fill(colour));
  const grid = make("div", "board", ...cells.slice(0, CELLS).map(swatch));
  grid.setAttribute("aria-hidden", "true");
  const legend = make("ul", "legend", ...kinds.map(([colour, name, bytes]) => legendItem(colour, `${name} ${size(bytes)}`)));
  return [grid, legend, make("p", "quiet", `A square is ${16 * each} tokens.`)];
}

// Requests

const rows = new Map();

function showRequests(traces) {
  const shown = traces.slice(0, SHOWN_REQUESTS);
  $("no-requests").hidden = shown.length > 0;
  for (const [id, row] of rows) {
    if (!shown.some((trace) => trace.id === id) && !row.open && !row.contains(document.activeElement)) {
      row.remove();
      rows.delete(id);
    }
  }
  // Rows stay in place, so that one which is open or has the focus is not disturbed.
  for (const trace of shown.toReversed()) {
    if (!rows.has(trace.id)) {
      rows.set(trace.id, make("details", "", make("summary", ""), make("div", "")));
      $("requests").prepend(rows.get(trace.id));
    }
    const row = rows.get(trace.id);
    if (!row.dataset.ended) fillRow(row, trace);
    if (trace.status) row.dataset.ended = "yes";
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

function fillRow(row, trace) {
  const total = trace.total_duration, hasFailed = trace.status >= 400;
  const tokens = `${trace.prompt_tokens} in (${trace.cached_tokens} cached), ${trace.output_tokens} out`;
  const outcome = !trace.status ? "under way" : trace.status === 499 ? "the client left" : hasFailed ? `failed with ${trace.status}` : tokens;
  const colourOf = (child, phase) => PHASES[child.name] ?? PHASES[phase.name];
  const leaves = trace.phases.flatMap((phase) => (phase.children.length ? phase.children : [phase])
    .map((child) => [colourOf(child, phase), child.duration]));
  row.firstChild.replaceChildren(
    make("span", "quiet", new Date(trace.created_at).toLocaleTimeString()),
    make("span", "", trace.model),
    make("span", hasFailed ? "error" : "quiet", outcome),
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
  row.lastChild.replaceChildren(...lines, make("p", "quiet", `${trace.path} · wherry trace ${trace.id}`));
}

function factsOf({ steps, batch_sizes: sizes, preemptions, draft_tokens: drafts, accepted_tokens: accepted }) {
  if (!steps?.count) return "";
  return [
    `${steps.count} step${steps.count > 1 ? "s" : ""}, batch up to ${Math.max(...Object.keys(sizes))}`,
    drafts && `${accepted} of ${drafts} draft tokens accepted`,
    preemptions && `preempted ${preemptions}×`,
  ].filter(Boolean).join(", ");
}

// Chat

let messages = [], replying = null;

function say(className, text) {
  const line = make("p", className, text);
  $("conversation").append(line);
  return line;
}

async function* documents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
  if (rest) yield JSON.parse(rest);
}

const asDataUrl = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
  reader.readAsDataURL(file);
});

async function converse(content, files) {
  const history = messages, question = { role: "user", content }, reply = { role: "assistant", content: "" };
  const asked = say("user", content);
  const thinking = say("quiet", ""), answer = say("assistant", "");
  let thought = "", drawing = null;
  const draw = () => {
    [thinking.textContent, answer.textContent, drawing] = [thought, reply.content, null];
    $("conversation").scrollTop = $("conversation").scrollHeight;
  };
  try {
    if (files.length) question.images = await Promise.all(files.map(asDataUrl));
    asked.prepend(...files.map((file, n) => Object.assign(new Image(), { src: question.images[n], alt: file.name })));
    const body = JSON.stringify({ model: $("model").value, messages: [...history, question] });
    for await (const part of documents(await fetch("/api/chat", { method: "POST", body, signal: replying.signal }))) {
      if (part.error) throw new Error(part.error);
      thought += part.message.thinking ?? "";
      reply.content += part.message.content;
      part.warnings?.forEach((warning) => say("quiet", warning));
      // Tokens can come faster than a page can be laid out.
      drawing ??= setTimeout(draw, DRAW_MS);
    }
  } catch (error) {
    if (error.name !== "AbortError") say("error", error.message);
  }
  if (reply.content) history.push(question, reply);
}

$("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (replying) return;
  const content = $("message").value, files = [...$("pictures").files];
  $("pictures").value = "";
  [replying, $("message").value, $("send").textContent] = [new AbortController(), "", "Stop"];
  await converse(content, files);
  [replying, $("send").textContent] = [null, "Send"];
});
$("send").addEventListener("click", (event) => {
  if (!replying) return;
  event.preventDefault();
  replying.abort();
});
$("clear").addEventListener("click", () => {
  replying?.abort();
  messages = [];
  $("conversation").replaceChildren();
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("chat").requestSubmit();
});

async function listModels() {
  const names = (await get("/api/tags")).models.map((model) => model.name), chosen = $("model").value;
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

async function poll() {
  try {
    if (!document.hidden) {
      const [{ models }, { traces }] = await Promise.all([get("/api/ps"), get("/api/traces")]);
      const processes = models.flatMap((model) => model.replicas?.map((own) => ({ name: model.name, ...own })) ?? model);
      showFigures(processes, traces);
      showModels(processes);
      showRequests(traces);
      if (!$("model").length) await listModels();
    }
    $("connection").textContent = "";
  } catch (error) {
    $("connection").textContent = `The server does not answer (${error.message}). Trying again.`;
  }
  setTimeout(poll, POLL_MS);
}

$("phases").append(...Object.entries(PHASES).map(([name, colour]) => legendItem(colour, name)), legendItem("var(--cached)", "the rest"));
window.addEventListener("focus", () => listModels().catch(() => {}));
poll();
