// The headline figures, where state is kept, and the configuration's notes and errors.

import { byId, html, patch, say } from "./dom.js";
import { exact, figure, percent, plural } from "./format.js";

const STORES = { redis: "State in Redis", sqlite: "State in a file", memory: "State in memory, lost at restart" };
const SINCE = "since the proxy started";

export function showSummary({ key_counts, keys_total, waiting, in_flight, embeddings }) {
  const { ready, attention } = key_counts;
  const { requests, calls, calls_saved, inputs, cache_hits } = embeddings;
  const toKeys = html("a", { href: "#keys-card", "data-state": "attention" }, "Show them");
  patch(byId("summary"), [
    headline("Keys ready", ready, `of ${plural(keys_total, "key")}`, keys_total > 0 && ready === 0),
    headline("Need attention", attention, attention ? toKeys : "failing, or cooling for long", attention > 0),
    headline("Waiting callers", waiting, "queued for a key", waiting > 0),
    headline("Calls in flight", in_flight, "at the providers"),
    headline(
      "Embedding calls saved",
      calls_saved,
      `${plural(requests, "request")} in ${plural(calls, "call")} ${SINCE}`,
    ),
    headline(
      "Embedding cache hits",
      cache_hits,
      `${percent(cache_hits, inputs)} of ${plural(inputs, "input")} ${SINCE}`,
    ),
  ]);
}

export function showStore({ store, processes, forgets_state }) {
  const place = store.degraded ? "State degraded" : STORES[store.kind];
  say(byId("store"), processes > 1 ? `${place} · ${processes} processes` : place);
  const meanwhile =
    "Requests are served, but cooldowns, pauses, counts and usage are in this process's memory only. " +
    "A call under a budget may be refused.";
  byId("forgets").hidden = !forgets_state;
  say(byId("unsaved"), store.copy_problem ?? "");
  banner("degraded", store.problem && [`${store.problem}.`, meanwhile]);
}

export function showConfiguration({ configuration: { key_file, refused, notices } }) {
  for (const element of document.querySelectorAll(".key-file")) patch(element, [key_file]);
  const meanwhile =
    "The old configuration stays in force: every key that worked before still works, and no new one does.";
  banner("refused", refused && ["An edit to the configuration was refused.", `${refused} ${meanwhile}`]);
  byId("notes").hidden = notices.length === 0;
  patch(byId("notes"), [
    html("summary", {}, `${plural(notices.length, "note")} on the configuration`),
    html(
      "ul",
      {},
      notices.map((notice) => html("li", {}, notice)),
    ),
  ]);
}

function banner(id, sentences) {
  byId(id).hidden = !sentences;
  patch(byId(id), sentences ? [html("strong", {}, sentences[0]), ` ${sentences[1]}`] : []);
}

function headline(name, value, note, worrying = false) {
  return html(
    "div",
    {},
    html("dt", { class: "quiet" }, name),
    html("dd", { class: worrying ? "figure warn" : "figure" }, figure(value)),
    html("dd", { class: "quiet" }, note),
  );
}
