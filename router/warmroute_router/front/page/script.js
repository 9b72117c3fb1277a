// Whatever comes from the router enters the page as text, and never as markup.

const REFRESH_MS = 1000;
const PATIENCE_MS = 10000;
const KEY_ITEM = "warmroute-api-key";

const byId = (id) => document.getElementById(id);
const count = (value) => (value === null ? "unknown" : value.toLocaleString("en"));
const percent = (part, whole) => (whole ? `${(Math.floor((1000 * part) / whole) / 10).toFixed(1)}%` : "–");
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const cell = (text, className = "") => Object.assign(element("td", className, text), { title: text });
const number = (text, className = "") => element("td", `number ${className}`, text);

function bar(shares) {
  const parts = Object.entries(shares).map(([className, share]) => {
    const part = element("i", className);
    part.style.width = `${100 * (share || 0)}%`;
    return part;
  });
  return element("td", "", element("div", "bar", ...parts));
}

// A table that has not changed is left alone, so that its text can be selected.
function fill(id, rows, whenEmpty) {
  const nothing = () => element("tr", "", Object.assign(cell(whenEmpty, "quiet"), { colSpan: 9 }));
  const body = Object.assign(element("tbody", "", ...(rows.length ? rows : [nothing()])), { id });
  if (!body.isEqualNode(byId(id))) byId(id).replaceWith(body);
}

function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

async function ask(path, fields) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const response = await fetch(path, {
    method: fields ? "POST" : "GET",
    body: fields && JSON.stringify(fields),
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

function showFigures({ totals, workers, waiting_prompts }, { requests, saved_prefill_seconds }) {
  const counted = requests.filter((request) => request.cached_tokens !== null && request.prompt_tokens);
  const overall = percent(totals.cached_tokens, totals.prompt_tokens);
  const checked = totals.prompts - totals.placed_by_messages;
  say("hit-rate", percent(sum(counted, (r) => r.cached_tokens), sum(counted, (r) => r.prompt_tokens)));
  say("hit-rate-note", totals.prompts ? `lately; ${overall} since the start` : "no prompts yet");
  say("saved", duration(saved_prefill_seconds));
  say("saved-note", `estimated from ${count(totals.cached_tokens)} tokens`);
  say("exact", percent(checked - totals.mispredictions, checked));
  say("exact-note", `${count(totals.mispredictions)} off, of ${count(checked)} prompts`);
  say("in-flight", count(sum(workers, (worker) => worker.in_flight)));
  say("in-flight-note", `and ${count(waiting_prompts)} waiting at the router`);
}

function workerRow(worker) {
  const { kv_cache_tokens: size, kv_used_tokens: used, kv_pinned_tokens: pinned } = worker;
  return element(
    "tr",
    "",
    cell(worker.state_reason ? `${worker.name} (${worker.state}: ${worker.state_reason})` : worker.name),
    cell(worker.engine === "simulated" ? "simulated" : `${worker.engine}, ${worker.device}`, "quiet"),
    number(count(worker.in_flight)),
    number(count(worker.queued_prefill_tokens)),
    bar({ pinned: pinned / size, kept: Math.max(0, used - pinned) / size }),
    number(`${count(used)} of ${count(size)}`),
  );
}

// The router keeps the first few prompts of a long list, so all of a row's counts are taken from those.
function requestRow({ time, id, outcome, prompts, prompt_tokens, first_token_seconds }) {
  const tokens = sum(prompts, (prompt) => prompt.prompt_tokens);
  const predicted = sum(prompts, (prompt) => prompt.predicted_cached_tokens);
  const cached = prompts.some((p) => p.cached_tokens === null) ? null : sum(prompts, (p) => p.cached_tokens);
  return element(
    "tr",
    "",
    cell(new Date(time).toLocaleTimeString("en-GB"), "quiet"),
    cell(id, "id"),
    cell([...new Set(prompts.map((prompt) => prompt.worker))].join(", ") || "–"),
    cell(outcome, ["ok", "cancelled"].includes(outcome) ? "" : "bad"),
    number(count(tokens) + (tokens < prompt_tokens ? ` of ${count(prompt_tokens)}` : "")),
    number(count(predicted)),
    number(count(cached), cached === null || cached === predicted ? "" : "bad"),
    bar({ pinned: cached / tokens }),
    number(duration(first_token_seconds)),
  );
}

function show(status, activity) {
  const names = [...status.models, ...status.adapters];
  say("subject", `${status.models.join(", ")} · policy ${status.policy}`);
  say("trouble", status.index_reachable ? "" : "Redis does not answer, so prompts are placed without the index.");
  showFigures(status, activity);
  fill("workers", status.workers.map(workerRow), "No worker has joined yet.");
  fill("requests", activity.requests.map(requestRow), "No requests yet.");
  if (String([...byId("model").options].map((option) => option.value)) !== String(names)) {
    byId("model").replaceChildren(...names.map((name) => new Option(name, name)));
  }
}

function askForKey(isAsking) {
  byId("key-form").hidden = !isAsking;
  byId("forget-key").hidden = isAsking || !sessionStorage.getItem(KEY_ITEM);
  document.querySelector("main").hidden = isAsking;
}

async function refresh() {
  const key = sessionStorage.getItem(KEY_ITEM);
  const isStale = () => key !== sessionStorage.getItem(KEY_ITEM);
  try {
    const answers = await Promise.all([ask("status"), ask("requests")]);
    if (isStale()) return;
    show(...answers);
    askForKey(false);
  } catch (error) {
    if (isStale()) return;
    if (error.status !== 401) return say("trouble", `The router does not answer: ${error.message}`);
    say("trouble", key ? "That API key is not valid." : "");
    askForKey(true);
  }
}

async function explain() {
  const text = byId("prompt").value;
  const content = {
    text: () => ({ prompt: text }),
    user: () => ({ messages: [{ role: "user", content: text }] }),
    messages: () => ({ messages: JSON.parse(text) }),
  }[byId("kind").value];
  const [prompt] = (await ask("explain", { ...content(), model: byId("model").value, cache_salt: byId("salt").value })).prompts;
  const row = (offer) =>
    element(
      "tr",
      "",
      cell(offer.worker, offer.worker === prompt.worker ? "chosen" : ""),
      number(count(offer.predicted_cached_tokens)),
      number(duration(offer.price ? offer.price.total_seconds : null)),
      cell(offer.reason, "prose"),
    );
  fill("offers", prompt.workers.map(row), "");
  return `Its ${count(prompt.prompt_tokens)} tokens would go to ${prompt.worker}.`;
}

byId("explain-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const [verdict, failed] = await explain().then((text) => [text, false], (error) => [error.message, true]);
  say("verdict", verdict);
  byId("verdict").className = failed ? "bad" : "";
  byId("explanation").hidden = failed;
});

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and neither can a key.
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim().replace(/[^!-~]/g, "?"));
  byId("key").value = "";
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
});

await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if (!document.hidden && byId("key-form").hidden) await refresh();
}
