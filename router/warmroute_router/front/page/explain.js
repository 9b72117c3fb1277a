// The box that asks where a prompt would go. Only the answer to the latest question is shown.

import { byId, cell, fill, number, remark, say } from "./dom.js";
import { ask, currentKey, parse } from "./router.js";
import { clock, count, duration } from "./words.js";

const FRESH_MS = 30000;

let questions = 0;
let serving = "";
let answered = null; // When the answer on show was asked for, and the workers that served then.
let wasCrlfPasted = false;

export function clearExplanation() {
  questions += 1;
  wasCrlfPasted = false;
  byId("explain-form").reset();
  showAnswer({});
}

export function updateExplanation({ models, adapters, workers }) {
  const names = [...models, ...adapters];
  const menu = byId("model");
  if (String([...menu.options].map((option) => option.value)) !== String(names)) {
    const chosen = menu.value;
    menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  serving = String(workers.map((worker) => [worker.address, worker.state]));
  if (!answered) return;
  const hasChanged = serving !== answered.serving;
  if (hasChanged || Date.now() - answered.time > FRESH_MS) {
    const why = hasChanged ? "the workers have changed since" : "the caches may have changed since";
    setState(`This answer is from ${clock(answered.time)}, and ${why}.`);
  }
}

// An answer that is being replaced, or is old, is dimmed.
function setState(text) {
  say("answer-state", text);
  byId("answer").className = text ? "dim" : "";
}

function showAnswer({ prompt, hint = "", problem = "", asked = null }) {
  answered = asked;
  setState("");
  byId("answer").ariaBusy = "false";
  say("verdict", prompt ? `Its ${count(prompt.prompt_tokens)} tokens ${describePlace(prompt)}.` : problem);
  byId("verdict").className = problem ? "bad" : "";
  say("hint", hint);
  byId("explanation").hidden = !prompt;
  const isChosen = (offer) => offer.worker === prompt.worker;
  const row = (offer) => [
    offer.worker,
    cell(isChosen(offer) ? "name chosen" : "name", offer.worker),
    cell("number", count(offer.predicted_cached_tokens), ...describeLoads(offer).map((text) => remark(text))),
    number(duration(offer.price ? offer.price.total_seconds : null)),
    cell("prose", offer.reason),
  ];
  byId("offers").replaceChildren();
  fill("offers", (prompt?.workers ?? []).toSorted((a, b) => isChosen(b) - isChosen(a)).map(row));
}

function describeLoads({ host_tokens, disk_tokens, pulled_tokens, pull_from }) {
  const sources = [[host_tokens, "host memory"], [disk_tokens, "disk"], [pulled_tokens, pull_from]];
  return sources.filter(([tokens]) => tokens).map(([tokens, source]) => `${count(tokens)} from ${source}`);
}

const computerOf = (prompt) => prompt.prefill_worker || prompt.worker;
const cachedOf = (prompt) => prompt.workers.find((offer) => offer.worker === computerOf(prompt))?.predicted_cached_tokens ?? 0;
const bestOf = (prompt) => Math.max(0, ...prompt.workers.map((offer) => offer.predicted_cached_tokens));
const describeRoute = ({ worker, prefill_worker }) => (prefill_worker ? `${worker} after a prefill on ${prefill_worker}` : worker);
const describePlace = (prompt) => `would go to ${describeRoute(prompt)}, which has ${count(cachedOf(prompt))} of them cached`;

function contentOf(kind, text) {
  if (kind === "text") return { prompt: text };
  if (kind === "user") return { messages: [{ role: "user", content: text }] };
  const given = parse(text);
  if (typeof given !== "object" || !given) throw new Error("That is not a JSON object or list.");
  return Array.isArray(given) ? { messages: given } : given;
}

async function explain(kind, text, settings) {
  const { prompts } = await ask("explain", { ...settings, ...contentOf(kind, text) });
  return prompts[0];
}

// A browser turns pasted CRLF into LF, and a chat's text lacks its template. So other readings are tried too.
async function findHint(kind, text, settings, prompt) {
  const isCold = !bestOf(prompt);
  const crlf = text.replaceAll("\n", "\r\n");
  const readings = [
    kind !== "messages" && crlf !== text && ["With CRLF line ends, which a browser changes to LF", kind, crlf],
    kind === "text" && isCold && ["As a user's chat message", "user", text],
    kind !== "messages" && /^\s*[[{]/.test(text) && parse(text) && ["As a request in JSON", "messages", text],
  ];
  for (const [label, ...reading] of readings.filter(Boolean)) {
    const other = await explain(...reading, settings).catch(() => null);
    if (other && bestOf(other) > bestOf(prompt)) return `${label}, its ${count(other.prompt_tokens)} tokens ${describePlace(other)}.`;
  }
  if (wasCrlfPasted && kind !== "messages") return "The pasted text had CRLF line ends, which a browser changes to LF.";
  const reminders = [
    kind !== "messages" && "If this is part of a chat, give the whole request as JSON: what comes before it counts too.",
    currentKey() && "Only this key's own cache is searched.",
  ];
  return isCold ? reminders.filter(Boolean).join(" ") : "";
}

byId("explain-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = ++questions;
  const asked = { time: Date.now(), serving };
  const given = [byId("kind").value, byId("prompt").value, { model: byId("model").value, cache_salt: byId("salt").value || undefined }];
  answered = null;
  setState("Asking…");
  byId("answer").ariaBusy = "true";
  let answer;
  try {
    const prompt = await explain(...given);
    answer = { prompt, asked, hint: await findHint(...given, prompt) };
  } catch (error) {
    answer = { problem: error.message };
  }
  if (question === questions) showAnswer(answer);
});

byId("prompt").addEventListener("paste", (event) => {
  wasCrlfPasted = event.clipboardData.getData("text").includes("\r\n");
});
