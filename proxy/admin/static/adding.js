// The dialogs that add keys and servers. New keys are checked as soon as they are saved.

import { ask, showSecrets, tell } from "./actions.js";
import { send } from "./api.js";
import { checkKeys } from "./checks.js";
import { byId, html, patch, say } from "./dom.js";
import { plural } from "./format.js";
import { keyPrefixes } from "./tables.js";

const keysForm = byId("add-keys").querySelector("form").elements;
const serverForm = byId("add-server").querySelector("form").elements;
const SERVERS_BY_PORT = { 11434: "ollama", 8080: "llamacpp", 8000: "vllm" };
let addresses = new Map(); // by provider, for those that have a custom base URL

export function showAdding({ configuration }) {
  addresses = new Map(Object.entries(configuration.custom_hosts));
  patch(
    byId("known-providers"),
    configuration.known_providers.map((value) => html("option", { value })),
  );
}

/** Groups the lines of a text by provider, going by the prefixes of the keys in them. */
function linesByProvider(text) {
  const lines = new Map();
  for (const line of text.split(/\r\n|\r|\n/)) {
    for (const [prefix, provider] of Object.entries(keyPrefixes)) {
      if (!new RegExp(`(?<![\\w-])${prefix}[\\w-]{12}`).test(line)) continue;
      lines.set(provider, [...(lines.get(provider) ?? []), line]);
    }
  }
  return lines;
}

/** Fills a field, unless the user has typed in it. */
function suggest(field, value) {
  if (field.value === "" || field.value === field.dataset.suggested) field.value = field.dataset.suggested = value;
}

function explainKeys({ target }) {
  const found = [...linesByProvider(keysForm.keys.value).keys()];
  if (target === keysForm.keys) suggest(keysForm.provider, found.length === 1 ? found[0] : "");
  keysForm.provider.required = found.length < 2;
  const named = keysForm.provider.value.trim().toLowerCase();
  const sentences = [
    found.length > 1 && !named && `These look like keys of ${found.join(", ")}. Each goes to its own provider.`,
    ...(named ? [named] : found)
      .filter((provider) => addresses.has(provider))
      .map((provider) => `Keys of ${provider} are sent to ${addresses.get(provider)}, as the configuration says.`),
  ];
  say(byId("keys-hint"), sentences.filter(Boolean).join(" "));
}

async function addKeys({ provider, keys }) {
  const sorted = provider.trim() ? new Map([[provider, [keys]]]) : linesByProvider(keys);
  const replies = [];
  for (const [name, lines] of sorted) {
    replies.push(await send("POST", "admin/keys?lasting=true", { provider: name, keys: lines.join("\n") }));
  }
  const taken = new Set([...sorted.values()].flat());
  const left = taken.has(keys) ? 0 : keys.split(/\r\n|\r|\n/).filter((line) => line.trim() && !taken.has(line)).length;
  return afterAdding(replies, left ? [`Skipped ${plural(left, "line")} whose provider could not be told.`] : []);
}

function afterAdding(replies, ownNotes = []) {
  const all = (field) => replies.flatMap((reply) => reply[field] ?? []);
  const notes = [...new Set([...all("notes"), ...ownNotes])];
  if (replies[0]?.secrets) return () => showSecrets({ secrets: Object.assign({}, ...all("secrets")), notes });
  const named = (labels) => (labels.length > 3 ? plural(labels.length, "key") : labels.join(", "));
  const [added, present] = [all("added"), all("already_present")];
  if (present.length) notes.unshift(`Already there: ${named(present)}.`);
  tell(added.length ? `Added ${named(added)} to ${all("file")[0]}.` : "Nothing was added.", notes);
  return () => added.length && checkKeys(added);
}

const addServer = async (fields) => afterAdding([await send("POST", "admin/servers?lasting=true", fields)]);

keysForm.keys.form.addEventListener("input", explainKeys);
keysForm.keys.form.addEventListener("reset", () => say(byId("keys-hint"), ""));
serverForm.api_base.addEventListener("input", ({ target }) =>
  suggest(serverForm.name, SERVERS_BY_PORT[/:(\d+)(\/|$)/.exec(target.value.trim())?.[1]] ?? ""),
);

for (const [action, submit] of Object.entries({ "add-keys": addKeys, "add-server": addServer })) {
  for (const button of document.querySelectorAll(`[data-action=${action}]`)) {
    button.addEventListener("click", () => ask(byId(action), submit));
  }
}
