// The table of workers, and the alarms that it gives.

import { bar, cell, fill, number, remark, say } from "./dom.js";
import { clock, count, firstFew, several } from "./words.js";

const ALARM_SECONDS = 600;
const TIER_NAMES = { host: "host memory", disk: "disk", peer: "peers" };

export function showWorkers({ workers, lost_workers, by_model }) {
  const nameCell = (worker) => cell("name", worker.name, remark(by_model.length > 1 && worker.served_as));
  const row = (worker) => [
    worker.address,
    nameCell(worker),
    cell("quiet", describeEngine(worker), remark(worker.adapters.length && `with ${firstFew(worker.adapters)}`)),
    cell(["ailing", "asleep"].includes(worker.state) ? "bad" : "", worker.state, remark(worker.state_reason)),
    number(count(worker.in_flight)),
    number(count(worker.queued_prefill_tokens)),
    cacheCell(worker),
  ];
  const lostRow = (worker) => [
    `lost ${worker.address}`,
    nameCell(worker),
    cell(worker.was_drained ? "quiet" : "bad", `${worker.was_drained ? "left" : "lost"} at ${clock(worker.time)}: ${worker.reason}`),
  ];
  const lost = lost_workers.filter((worker) => !worker.was_drained).map(lostRow);
  const left = lost_workers.filter((worker) => worker.was_drained).map(lostRow);
  fill("workers", [...lost, ...workers.map(row), ...left], "No worker is connected.");
  say("worker-notes", describeNotes(workers));
}

export function findAlarms({ workers, lost_workers, by_model, index_reachable }) {
  const serving = workers.filter((worker) => worker.state === "serving");
  const unserved = by_model.map((model) => model.name).filter((name) => !serving.some((w) => w.served_as === name));
  const lost = lost_workers.filter((w) => !w.was_drained && (w.seconds_ago < ALARM_SECONDS || unserved.includes(w.served_as)));
  const ailing = workers.filter((worker) => worker.state === "ailing");
  const list = (state, some) => some.length && `${several(some.length, "worker")} ${state}: ${firstFew(some.map((w) => w.name))}.`;
  return [
    serving.length ? unserved.length && `No worker can serve ${firstFew(unserved)}.` : "No worker can serve, so requests fail.",
    list("lost", lost),
    list("ailing", ailing),
    !index_reachable && "Redis does not answer, so prompts are placed without the index.",
  ].filter(Boolean);
}

function describeEngine({ engine, device, vllm }) {
  return vllm || engine === "simulated" ? engine : `${engine}, ${device}`;
}

function cacheCell({ kv_cache_tokens: size, kv_used_tokens: used, kv_pinned_tokens: pinned, tiers, vllm }) {
  const isUsedKnown = vllm?.cache_known_from !== "requests";
  const kept = isUsedKnown ? Math.max(0, used - pinned) : 0;
  return cell(
    "cache",
    size && bar({ pinned: pinned / size, kept: kept / size }),
    remark(size || isUsedKnown ? share(isUsedKnown ? used : null, size) : "unknown"),
    ...tiers.filter((tier) => tier.name !== "peer" || tier.loaded_tokens).map((tier) => remark(describeTier(tier))),
  );
}

function describeTier({ name, used_tokens, capacity_tokens, loaded_tokens }) {
  const held = name === "peer" ? "" : `${share(used_tokens, capacity_tokens)}, `;
  return `${TIER_NAMES[name] ?? name}: ${held}${count(loaded_tokens)} loaded`;
}

const share = (used, size) => count(used) + (size ? ` of ${count(size)}` : "");

// Each note once, however many servers have it.
function describeNotes(workers) {
  const names = new Map();
  for (const { name, vllm } of workers) {
    for (const note of vllm?.notes ?? []) names.set(note, [...(names.get(note) ?? []), name]);
  }
  return [...names].map(([note, some]) => `${firstFew(some)}: ${note}`).join("\n");
}
