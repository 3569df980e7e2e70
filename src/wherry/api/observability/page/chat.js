// The chat box.
import { $, make } from "./elements.js";
import { send } from "./server.js";

const DRAW_MS = 50, LONG_NAME = 32;
let models = [], messages = [], replying = null;

export function offerModels(stored) {
  const chosen = $("model").value, names = (some) => some.map((model) => model.name).sort().join();
  const able = stored.filter((model) => model.capabilities?.includes("completion"));
  // A list that is replaced closes under the pointer.
  if (names(able) !== names(models)) $("model").replaceChildren(...able.map(({ name }) => new Option(name, name, false, name === chosen)));
  models = able;
  $("welcome").hidden = stored.length > 0;
  $("send").disabled = !able.length && !replying;
  describeModel();
}

function describeModel() {
  const model = models.find(({ name }) => name === $("model").value);
  $("attaching").hidden = !model?.capabilities.includes("vision");
  if ($("attaching").hidden) $("pictures").value = "";
  $("model-note").textContent = !model ? "No stored model can chat. Get one with wherry pull." : model.name.length > LONG_NAME ? model.name : "";
}

// The box follows a reply, unless the reader has scrolled back.
function following(change, isForced) {
  const box = $("conversation"), isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd || isForced) box.scrollTop = box.scrollHeight;
}

function say(className, text) {
  const line = make("p", className, text);
  following(() => $("conversation").append(line), className === "user" || className === "error");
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
  const asked = say("user", content), thinking = say("quiet", ""), answer = say("assistant", "");
  let thought = "", drawing = null, last = {};
  const draw = () => following(() => [thinking.textContent, answer.textContent, drawing] = [thought, reply.content, null]);
  try {
    if (files.length) question.images = await Promise.all(files.map(asDataUrl));
    asked.prepend(...files.map((file, n) => Object.assign(new Image(), { src: question.images[n], alt: file.name })));
    const body = JSON.stringify({ model: $("model").value, messages: [...history, question] });
    for await (last of documents(await send("/api/chat", { method: "POST", body, signal: replying.signal }))) {
      if (last.error) throw new Error(last.error);
      thought += last.message.thinking ?? "";
      reply.content += last.message.content;
      // Tokens can come faster than a page can be laid out.
      drawing ??= setTimeout(draw, DRAW_MS);
    }
    if (!last.done) throw new Error("The server stopped in the middle of its reply.");
    draw();
    last.warnings?.forEach((warning) => say("warning", warning));
    say("quiet rate", `${last.eval_count} tokens, at ${(last.eval_count / last.eval_duration * 1e9).toFixed(1)} a second`);
  } catch (error) {
    draw();
    if (error.name !== "AbortError") {
      say("error", error.name === "TypeError" ? "The server cannot be reached." : error.message).scrollIntoView({ block: "nearest" });
      if (!reply.content) $("message").value ||= content;
    }
  }
  if (reply.content) history.push(question, reply);
}

$("model").addEventListener("change", describeModel);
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
