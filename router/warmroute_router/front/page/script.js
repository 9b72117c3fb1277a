// Keeps the page up to date, and says so when it cannot.

import { byId, say } from "./dom.js";
import { clearExplanation, updateExplanation } from "./explain.js";
import { showFigures, showMisses, showModels, showPlots, showTenants } from "./figures.js";
import { showRequests } from "./requests.js";
import { ask, currentKey, forgetKey, keepKey } from "./router.js";
import { clock, firstFew } from "./words.js";
import { findAlarms, showWorkers } from "./workers.js";

const REFRESH_MS = 1000;
const LATE_MS = 2500;

const main = document.querySelector("main");
let shownAt = null;

function show(status, activity) {
  say("subject", [firstFew(status.models), `policy ${status.policy}`].filter(Boolean).join(" · "));
  showFigures(status, activity);
  showPlots(activity);
  showModels(status);
  showWorkers(status);
  showMisses(activity);
  showTenants(status);
  updateExplanation(status);
  showRequests(status, activity);
  shownAt = Date.now();
  main.className = "";
  warn(findAlarms(status).join(" "));
  askForKey(false);
}

function warn(text) {
  say("trouble", text);
  document.title = text ? "(!) warmroute" : "warmroute";
}

function showOutage(why) {
  main.className = "dim";
  warn(shownAt ? `${why} The figures are from ${clock(shownAt)}.` : why);
}

function askForKey(isAsking) {
  byId("key-form").hidden = !isAsking;
  byId("forget-key").hidden = isAsking || !currentKey();
  main.hidden = isAsking;
}

// The next key may be someone else's.
function forgetUser() {
  shownAt = null;
  say("subject", "");
  clearExplanation();
  for (const body of main.querySelectorAll("tbody")) body.replaceChildren();
}

async function refresh() {
  const key = currentKey();
  const hasKeyChanged = () => key !== currentKey();
  const late = setTimeout(() => hasKeyChanged() || showOutage("The router does not answer in time."), LATE_MS);
  try {
    const answers = await Promise.all([ask("status"), ask("requests")]);
    if (!hasKeyChanged()) show(...answers);
  } catch (error) {
    if (hasKeyChanged()) return;
    if (error.status !== 401) return showOutage(error.message);
    warn(key ? "That API key is not valid." : "");
    forgetUser();
    askForKey(true);
  } finally {
    clearTimeout(late);
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(byId("key").value);
  byId("key").value = "";
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  forgetKey();
  forgetUser();
  location.reload();
});

await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if (!document.hidden && byId("key-form").hidden) await refresh();
}
