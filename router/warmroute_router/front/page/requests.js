// The table of recent requests.

import { bar, cell, element, fill, number, remark } from "./dom.js";
import { clock, count, duration, several, sum } from "./words.js";

export function showRequests({ models, adapters, tenants }, { requests }) {
  const describeOwner = ({ key_name, model }) =>
    [tenants.length && key_name, models.length + adapters.length > 1 && model].filter(Boolean).join(", ");
  fill("requests", requests.map((request) => requestRow(request, describeOwner(request))), "No requests yet.");
}

// The router keeps only the first few of a long list of prompts, which then do not add up to the request's prediction.
function requestRow(request, owner) {
  const { time, id, outcome, prompts, prompt_tokens, cached_tokens, failovers } = request;
  const isWhole = sum(prompts, (prompt) => prompt.prompt_tokens) === prompt_tokens;
  const predicted = sum(prompts, (prompt) => prompt.predicted_cached_tokens);
  const loaded = sum(prompts, (prompt) => prompt.loaded_tokens ?? 0);
  const isOff = isWhole && cached_tokens !== null && cached_tokens !== predicted && !request.placed_by_messages;
  const workers = [...new Set(prompts.map((prompt) => prompt.worker))].join(", ");
  const moves = failovers && `moved ${failovers === 1 ? "once" : several(failovers, "time")}`;
  const misses = [...new Set(prompts.map(describeMiss).filter(Boolean))].join("; ");
  return [
    `${time} ${id}`,
    cell("quiet", clock(time)),
    cell("name", Object.assign(element("span", "id", id), { title: id }), remark(owner)),
    cell("name", workers || "–", remark(moves, "bad")),
    cell(["ok", "cancelled"].includes(outcome) ? "" : "bad", outcome),
    number(count(prompt_tokens)),
    number(isWhole ? (request.placed_by_messages ? "about " : "") + count(predicted) : "–"),
    number(count(cached_tokens), isOff ? "bad" : ""),
    cell(
      "hit",
      cached_tokens !== null && prompt_tokens && bar({ pinned: cached_tokens / prompt_tokens }),
      remark(misses),
      remark(isWhole && loaded && `${count(loaded)} loaded`),
    ),
    number(duration(request.first_token_seconds)),
  ];
}

function describeMiss({ miss_reason, changed_message }) {
  return changed_message ? `${miss_reason} at ${changed_message}` : miss_reason;
}
