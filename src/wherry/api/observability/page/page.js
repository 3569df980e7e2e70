// Polls the server, and says how that goes.
import { offerModels } from "./chat.js";
import { $, span } from "./elements.js";
import { showFigures } from "./figures.js";
import { processesOf, showModels } from "./models.js";
import { showRequests } from "./requests.js";
import { KeyError, get, useKey } from "./server.js";

const POLL_MS = 1000, LISTING_MS = 3000, TRACES = 100;
let answered = Date.now(), listed = 0, timer = null;

async function refresh() {
  const [{ models }, { traces, now }] = await Promise.all([get("/api/ps"), get(`/api/traces?limit=${TRACES}`)]);
  // The clock of a phone, or of another machine, may differ.
  const processes = processesOf(models), serversTime = Date.parse(now);
  showFigures(processes, traces, serversTime);
  showModels(processes, traces, serversTime);
  showRequests(traces);
  if (Date.now() - listed > LISTING_MS) {
    listed = Date.now();
    // A large store can be slow to list, which says nothing of the server's health.
    get("/api/tags").then((tags) => offerModels(tags.models), () => {});
  }
}

function report(text, isStale) {
  if ($("connection").textContent !== text) $("connection").textContent = text;
  document.body.classList.toggle("stale", isStale);
  document.title = isStale ? "wherry: no answer" : "wherry";
}

async function poll() {
  try {
    if (!document.hidden) {
      await refresh();
      [answered, $("sign-in").hidden] = [Date.now(), true];
      report("Live", false);
    }
  } catch (error) {
    if (error instanceof KeyError) {
      report(error.message, true);
      // Polling on would only fill the server's log with refusals.
      $("sign-in").hidden = false;
      $("key").focus();
      return;
    }
    const cause = { TimeoutError: "it has hung, or is overloaded", TypeError: "it cannot be reached" }[error.name] ?? error.message;
    report(`The server does not answer: ${cause}. This is how it was ${span((Date.now() - answered) / 1000)} ago.`, true);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value);
  [$("key").value, listed] = ["", 0];
  poll();
});
poll();
