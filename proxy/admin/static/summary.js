// The headline figures, and where state is kept.

import { byId, html, patch, say } from "./dom.js";
import { count, percent, plural } from "./format.js";

const STORES = { redis: "State in Redis", sqlite: "State in a file", memory: "State in memory, lost at restart" };

export function showSummary({ keys, keys_total, waiting, in_flight, embeddings }) {
  const ready = keys.filter((key) => key.state === "ready").length;
  const { requests, calls, calls_saved, inputs, cache_hits } = embeddings;
  const among = keys_total > keys.length ? `of the first ${count(keys.length)}` : `of ${plural(keys_total, "key")}`;
  patch(byId("summary"), [
    figure("Keys ready", ready, among, keys.length > 0 && ready === 0),
    figure("Waiting callers", waiting, "queued for a key", waiting > 0),
    figure("Calls in flight", in_flight, "at the providers"),
    figure("Embedding calls saved", calls_saved, `${plural(requests, "request")} in ${plural(calls, "call")}`),
    figure("Cache hits", cache_hits, `${percent(cache_hits, inputs)} of ${plural(inputs, "input")}`),
  ]);
}

export function showStore({ store, processes }) {
  const place = store.degraded ? "State degraded" : (STORES[store.kind] ?? store.kind);
  say(byId("store"), processes > 1 ? `${place} · ${processes} processes` : place);
  byId("degraded").hidden = !store.degraded;
}

function figure(name, value, note, worrying = false) {
  return html(
    "div",
    {},
    html("dt", { class: "quiet" }, name),
    html("dd", { class: worrying ? "figure warn" : "figure" }, count(value)),
    html("dd", { class: "quiet" }, note),
  );
}
