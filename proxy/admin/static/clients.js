// The list of clients: making, changing and revoking them.

import { ask, confirmFirst, onRowAction, refreshNow, rowButton, showSecrets, tell } from "./actions.js";
import { send } from "./api.js";
import { byId, html, patch, say } from "./dom.js";
import { plural } from "./format.js";
import { PAGE, Pager, onFilter, showRows } from "./lists.js";
import { quotas } from "./quotas.js";

const date = new Intl.DateTimeFormat("en", { dateStyle: "medium" });
const form = byId("client-form").querySelector("form");
const limitFields = [...form.querySelectorAll("fieldset input")];
const pager = new Pager(byId("client-pages"), refreshNow);
let clients = [];

export const clientQuery = () => ({ q: byId("client-search").value.trim(), start: pager.start, limit: PAGE });

export function showClients({ clients: page, total, matching, keyless, complete }) {
  if (pager.fit(matching)) return refreshNow();
  clients = page;
  byId("clients-stale").hidden = complete;
  byId("keyless").hidden = !keyless;
  byId("client-filters").hidden = total <= PAGE && !byId("client-search").value;
  patch(byId("client-count"), [total > 0 && plural(total, "client")]);
  pager.show(matching);
  const none = complete
    ? "Give each app or teammate a key of its own, with its own limits."
    : "Clients cannot be read until the store is back.";
  const nothing = total ? "No client matches." : none;
  showRows(byId("clients"), clients.map(clientRow), nothing);
}

function clientRow({ name, source, created, models, quota }) {
  const fixed = source !== "api" && { off: true, hint: `${name} is set in the configuration. Edit it there.` };
  const origin = fixed ? "From the configuration" : `Made ${date.format(created * 1000)}`;
  return html(
    "li",
    { class: "client", "data-id": name },
    html("div", {}, html("h3", {}, name), html("p", { class: "quiet" }, origin)),
    html(
      "div",
      { class: "findings" },
      html("p", {}, models.includes("*") ? "All models" : models.join(", ") || "No models"),
      quota.length ? quotas(quota) : html("p", { class: "quiet" }, "No limits"),
    ),
    html(
      "div",
      { class: "actions" },
      rowButton("change", "Change", name, { ...fixed }),
      rowButton("revoke", "Revoke", name, { ...fixed }),
    ),
  );
}

/** Returns the form's fields as the API takes them. A null removes a limit. */
function policy() {
  const limits = limitFields.map(({ name, value }) => [name, value === "" ? null : Number(value)]);
  return { models: form.elements.models.value.trim() || null, ...Object.fromEntries(limits) };
}

function fillForm(title, client) {
  patch(byId("client-form-title"), [title]);
  form.elements.name.value = client.name ?? "";
  form.elements.name.closest("label").hidden = "name" in client;
  form.elements.models.value = client.models?.includes("*") ? "" : (client.models?.join(", ") ?? "");
  for (const field of limitFields) field.value = client[field.name] || "";
}

function showIssuedKey({ name, key, notes }) {
  const { elements } = byId("issued").querySelector("form");
  patch(byId("issued-title"), [`The key for ${name}`]);
  patch(byId("copy-key"), ["Copy key"]);
  say(byId("issued-notes"), notes.join(" "));
  elements.key.value = key;
  elements.url.value = new URL("v1", location.href);
  byId("copy-key").hidden = !navigator.clipboard; // there is no clipboard on plain HTTP
  byId("copy-key").onclick = async () => {
    await navigator.clipboard.writeText(elements.key.value);
    patch(byId("copy-key"), ["Copied"]);
  };
  ask(byId("issued"), () => {});
  elements.key.select();
}

byId("new-client").addEventListener("click", () => {
  fillForm("New client", {});
  ask(byId("client-form"), async ({ name }) => {
    const client = await send("POST", "admin/clients?lasting=true", { name: name.trim(), ...policy() });
    return () => (client.secrets ? showSecrets(client) : showIssuedKey(client));
  });
});

onFilter(byId("client-filters"), pager, refreshNow);

const pathOf = (name) => `admin/clients/${encodeURIComponent(name)}`;

onRowAction(byId("clients"), {
  change(name) {
    const client = clients.find((client) => client.name === name);
    fillForm(`Change ${name}`, client);
    const before = policy();
    ask(byId("client-form"), async () => {
      // Only changed fields are sent, so that somebody else's edit to another field is kept.
      const changes = Object.entries(policy()).filter(([field, value]) => value !== before[field]);
      const { notes } = await send("PATCH", pathOf(name), Object.fromEntries(changes));
      tell(`Changed ${name}.`, notes);
    });
  },

  revoke(name) {
    confirmFirst("Revoke", name, "Its key stops working at once, and cannot be brought back.", async () => {
      const { notes } = await send("DELETE", pathOf(name));
      tell(`Revoked ${name}.`, notes);
      return () => byId("new-client").focus({ preventScroll: true }); // the focused row is about to go
    });
  },
});
