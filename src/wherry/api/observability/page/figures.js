// The live figures, and their charts.
import { $, make, sum, time } from "./elements.js";

const HISTORY_MS = 60_000;
// Polls that lie further apart give no rate, and leave a gap in the charts.
const APART_MS = 3500;
const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];
const whole = (number) => number.toFixed(0);

let samples = [], counts = new Map(), streams = new Map();

export function showFigures(processes, traces, serversTime) {
  const now = performance.now(), elapsed = now - (samples.at(-1)?.now ?? -Infinity);
  const before = elapsed < APART_MS ? counts : null;
  counts = new Map(processes.map((process) => [process.key, process]));
  // A process that is new has counted from nothing. One that did not answer has no count.
  const grown = (process, name) => process[name] - (before.has(process.key) ? before.get(process.key)[name] : 0);
  const rate = (name) => before ? sum(processes.map((process) => Math.max(0, grown(process, name)) || 0)) / elapsed * 1000 : undefined;
  const age = (trace) => serversTime - Date.parse(trace.created_at) - trace.total_duration / 1e6;
  const running = traces.filter((trace) => !trace.status), recent = traces.filter((trace) => age(trace) < HISTORY_MS);
  const justEnded = traces.filter((trace) => trace.status && trace.tokens_per_second && age(trace) < APART_MS);
  if (!before) streams.clear();
  const gaps = liveGaps(running);
  samples = samples.filter((sample) => now - sample.now < HISTORY_MS);
  samples.push({
    now,
    requests: running.length,
    output: rate("output_tokens"),
    prompt: rate("prompt_tokens"),
    first: median(recent.map((trace) => trace.first_token_duration).filter(Boolean)),
    gap: median(gaps.length ? gaps : justEnded.map((trace) => 1e9 / trace.tokens_per_second)),
  });
  const waiting = sum(processes.map((process) => process.waiting ?? 0));
  $("figures").replaceChildren(
    figure("requests", `requests under way${waiting ? `, and ${waiting} sequences waiting` : ""}`, whole),
    figure("output", "tokens generated a second", whole),
    figure("prompt", "prompt tokens read a second", whole),
    figure("first", "to the first token, median", time),
    figure("gap", "between tokens now, median", time),
  );
}

// For each running reply, the mean gap since it was last seen to grow. That of a stalled one rises.
function liveGaps(running) {
  const before = streams, answering = running.filter((trace) => trace.output_tokens);
  streams = new Map();
  return answering.map((trace) => {
    const last = before.get(trace.id) ?? { tokens: 1, at: trace.first_token_duration }, more = trace.output_tokens - last.tokens;
    streams.set(trace.id, more > 0 ? { tokens: trace.output_tokens, at: trace.total_duration } : last);
    return (trace.total_duration - last.at) / Math.max(1, more);
  });
}

function figure(name, caption, format) {
  const top = Math.max(...samples.map((sample) => sample[name] ?? 0)) || 1, { now, [name]: last } = samples.at(-1);
  const steps = samples.map((sample, n) => {
    const joins = samples[n - 1]?.[name] !== undefined && sample.now - samples[n - 1].now < APART_MS;
    return sample[name] === undefined ? "" : `${joins ? "L" : "M"}${1 - (now - sample.now) / HISTORY_MS},${1 - sample[name] / top}h0`;
  });
  const [chart, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  chart.setAttribute("viewBox", "0 -0.05 1.01 1.1");
  chart.setAttribute("preserveAspectRatio", "none");
  chart.setAttribute("aria-hidden", "true");
  line.setAttribute("d", steps.join(""));
  chart.append(line);
  const element = make("div", "", make("b", "", last === undefined ? "–" : format(last)), make("p", "quiet", caption), chart);
  element.id = `figure-${name}`;
  return element;
}
