// The list of keys: filtering, pausing, resuming, resetting, checking and removing them.

import { confirmFirst, onRowAction, refreshAll, refreshNow, tell } from "./actions.js";
import { send } from "./api.js";
import { FINDINGS } from "./checks.js";
import { byId, html, patch } from "./dom.js";
import { exact, plural } from "./format.js";
import { keyRow } from "./key_row.js";
import { PAGE, Pager, isInUse, onFilter, showRows } from "./lists.js";
import { STATES } from "./states.js";

const list = byId("keys");
const pager = new Pager(byId("key-pages"), lookAgain);
let shown = new Map(); // by label
let isNewQuery = true;

/** Returns the list's query. While the list is in use, it names the keys shown, so rows update but do not move. */
export function keyQuery() {
  const held = !isNewQuery && isInUse(list);
  const scope = byId("key-scope").value; // a provider, or provider/model
  return {
    q: byId("key-search").value,
    state: byId("key-state").value,
    [scope.includes("/") ? "model" : "provider"]: scope,
    start: pager.start,
    limit: PAGE,
    labels: held ? [...shown.keys()].join(",") : "",
  };
}

export function showKeys(overview, query, receivedAt) {
  const { keys_total, keys_matching, store } = overview;
  // If the pointer entered the list during the request, this reply could move the row under it. Ask again.
  if (!query.labels && keyQuery().labels) return refreshNow();
  if (!query.labels && pager.fit(keys_matching)) return refreshNow();
  isNewQuery = false;
  shown = new Map(overview.keys.map((key) => [key.label, key]));
  byId("keys-card").hidden = keys_total === 0;
  byId("keys-held").hidden = !query.labels;
  const among = keys_matching < keys_total ? `${exact(keys_matching)} of ` : "";
  patch(byId("key-count"), [among + plural(keys_total, "key")]);
  showFilters(overview);
  const rows = overview.keys.map((key) => keyRow(key, store.shared, receivedAt));
  showRows(list, rows, "No key matches.");
  pager.show(keys_matching);
}

function showFilters({ key_counts, providers }) {
  const scope = byId("key-scope").value;
  const names = { attention: "Need attention", ...Object.fromEntries(STATES.map(({ state, name }) => [state, name])) };
  // The counts are of all keys, whatever the model.
  const counted = (state) => (scope ? names[state] : `${names[state]} (${exact(key_counts[state])})`);
  patch(byId("key-state"), [option("", "Any state"), ...Object.keys(names).map((state) => option(state, counted(state)))]);
  const scopes = providers.flatMap(({ name, models }) => [name, ...models.map((model) => `${name}/${model}`)]);
  const offered = [...new Set([...scopes, scope])].filter(Boolean);
  patch(byId("key-scope"), [option("", "Any model"), ...offered.map((name) => option(name))]);
}

const option = (value, text = value) => html("option", { value, "data-id": value }, text);

function lookAgain() {
  isNewQuery = true;
  refreshNow();
}

onFilter(byId("key-filters"), pager, lookAgain);

// Clicking a count elsewhere on the page filters the list to the keys that it counts.
byId("dashboard").addEventListener("click", ({ target }) => {
  const link = target.closest("a[data-state]");
  if (!link) return;
  byId("key-search").value = "";
  byId("key-state").value = link.dataset.state;
  byId("key-scope").value = link.dataset.provider ?? "";
  pager.start = 0;
  lookAgain();
});

const pathOf = (label) => `admin/keys/${encodeURIComponent(label)}`;

const switchTo = (action, done) => async (label) => {
  const { notes } = await send("POST", `${pathOf(label)}/${action}`);
  tell(`${done} ${label}.`, notes);
};

onRowAction(list, {
  pause: switchTo("pause", "Paused"),
  resume: switchTo("resume", "Resumed"),
  reset: switchTo("reset", "Cleared the cooldowns and learned limits of"),

  async check(label) {
    tell(`Checking ${label}…`, [], "");
    const { finding, reason, notes } = await send("POST", `${pathOf(label)}/check`);
    const [words, tone] = FINDINGS[finding];
    tell(`${label} ${words}`, [reason, ...notes].filter(Boolean), notes.length ? "warn" : tone);
  },

  remove(label) {
    const consequence = `It is deleted from ${shown.get(label).source.file}, and stays valid at its provider.`;
    confirmFirst("Remove", label, consequence, async () => {
      const { file, notes } = await send("DELETE", pathOf(label));
      tell(`Removed ${label} from ${file}.`, notes);
      return () => byId("key-search").focus({ preventScroll: true }); // the focused row is about to go
    });
  },
});

document.addEventListener("keys-changed", () => {
  isNewQuery = true;
  refreshAll();
});
