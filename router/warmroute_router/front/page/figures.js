// The figures and plots at the top, and the tables of totals.

import { byId, cell, element, fill, number, remark, renew, say } from "./dom.js";
import { count, duration, percent, several, sum } from "./words.js";

const UNTOLD = "the servers do not tell cached tokens";

function hitRate({ prompt_tokens, cached_tokens, untold_prompt_tokens }) {
  const told = prompt_tokens - untold_prompt_tokens;
  return prompt_tokens && !told ? "unknown" : percent(cached_tokens, told);
}

export function showFigures({ totals, workers, waiting_prompts }, { requests, saved_prefill_seconds }) {
  const lately = {
    prompt_tokens: sum(requests, (request) => request.prompt_tokens),
    cached_tokens: sum(requests, (request) => request.cached_tokens ?? 0),
    untold_prompt_tokens: sum(requests, (request) => (request.cached_tokens === null ? request.prompt_tokens : 0)),
  };
  const isUnknown = hitRate(totals) === "unknown";
  const overall = `lately; ${hitRate(totals)} since the start${totals.untold_prompt_tokens ? ", where it is known" : ""}`;
  say("hit-rate", hitRate(lately));
  say("hit-rate-note", isUnknown ? UNTOLD : totals.prompts ? overall : "no prompts yet");

  say("saved", isUnknown ? "unknown" : duration(saved_prefill_seconds));
  say("saved-note", isUnknown ? UNTOLD : `estimated from ${several(totals.cached_tokens, "token")}`);

  const checked = totals.prompts - totals.placed_by_messages - totals.unchecked_prompts;
  say("exact", isUnknown ? "unknown" : percent(checked - totals.mispredictions, checked));
  say("exact-note", isUnknown ? UNTOLD : `${count(totals.mispredictions)} off, of ${several(checked, "prompt")}`);

  say("in-flight", count(sum(workers, (worker) => worker.in_flight)));
  say("in-flight-note", `and ${count(waiting_prompts)} waiting at the router`);
}

export function showPlots({ last_hour }) {
  const shares = last_hour.map((minute) => (minute.prompt_tokens ? minute.cached_tokens / minute.prompt_tokens : null));
  const waits = last_hour.map((minute) => minute.mean_first_token_seconds);
  plot("hit-plot", shares, 1, (share) => percent(share, 1));
  plot("wait-plot", waits, Math.max(0.001, ...waits), duration);
}

// A column for each minute. One without a value is left empty, and one whose value is 0 is not.
function plot(id, values, top, describe) {
  const columns = values.map((value, at) => {
    const column = element("i", value === null ? "" : "pinned");
    const age = values.length - 1 - at;
    if (value === null) return column;
    column.style.height = `${(100 * value) / top}%`;
    column.title = `${describe(value)}, ${age ? `${several(age, "minute")} ago` : "in this minute"}`;
    return column;
  });
  const latest = columns.findLast((column) => column.title)?.title;
  byId(id).ariaLabel = latest ?? "nothing in the last hour";
  say(`${id}-top`, latest ? describe(top) : "nothing in the last hour");
  renew(byId(id), columns);
}

export function showModels({ by_model }) {
  byId("models-card").hidden = by_model.length < 2 && !by_model[0]?.aliases.length;
  const row = ({ name, aliases, workers, waiting_prompts, backlog_seconds, totals }) => [
    name,
    cell("name", name, remark(aliases.length && `also ${aliases.join(", ")}`)),
    number(count(workers), workers ? "" : "bad"),
    number(count(waiting_prompts)),
    number(duration(backlog_seconds)),
    number(count(totals.prompts)),
    number(hitRate(totals)),
  ];
  fill("models", by_model.map(row));
}

export function showMisses({ misses }) {
  byId("misses-card").hidden = !misses.length;
  const row = ({ reason, lost_prefill_seconds, prompts, advice }) => [
    reason,
    cell("", reason),
    number(duration(lost_prefill_seconds)),
    number(count(prompts)),
    cell("prose", advice),
  ];
  fill("misses", misses.map(row));
}

export function showTenants({ tenants }) {
  byId("tenants-card").hidden = !tenants.length;
  const row = (tenant) => [
    tenant.name,
    cell("name", tenant.name),
    number(count(tenant.requests)),
    number(count(tenant.limited_requests), tenant.limited_requests ? "bad" : ""),
    number(count(tenant.prompt_tokens)),
    number(count(tenant.cached_tokens)),
    number(count(tenant.completion_tokens)),
  ];
  fill("tenants", tenants.map(row));
}
