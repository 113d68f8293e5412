// Making, reordering and removing aliases.

import { ask, confirmFirst, onRowAction, showSecrets, tell } from "./actions.js";
import { send } from "./api.js";
import { byId, html, patch } from "./dom.js";

const dialog = byId("alias-form");
const { elements } = dialog.querySelector("form");
let aliases = [];
let targets = [];

export function offerForEditing(latest) {
  aliases = latest;
  const names = aliases.flatMap(({ name, models }) => [name, ...models.map(({ model }) => model)]);
  patch(
    byId("known-models"),
    [...new Set(names)].map((value) => html("option", { value })),
  );
}

function showTargets() {
  const button = (move, name, target, off) =>
    html(
      "button",
      { type: "button", "data-move": move, "aria-label": `${name} ${target}`, "aria-disabled": off && "true" },
      name,
    );
  const item = (target, place) =>
    html(
      "li",
      { "data-id": target },
      html("span", {}, target),
      button("-1", "Up", target, place === 0),
      button("1", "Down", target, place === targets.length - 1),
      button("out", "Remove", target, false),
    );
  patch(byId("targets"), targets.map(item));
}

function addTypedTargets() {
  targets = [...new Set([...targets, ...elements.target.value.split(/[\s,]+/).filter(Boolean)])];
  elements.target.value = "";
  showTargets();
}

const pathOf = (name) => `admin/models/${encodeURIComponent(name)}?lasting=true`;

function afterEdit(verb, reply) {
  if (reply.secrets) return () => showSecrets(reply);
  tell(`${verb} ${reply.name} in ${reply.file}.`, reply.notes);
}

function edit(alias) {
  patch(byId("alias-form-title"), [alias ? `Change ${alias.name}` : "New alias"]);
  elements.name.value = alias?.name ?? "";
  elements.name.closest("label").hidden = Boolean(alias);
  targets = [...(alias?.targets ?? [])];
  showTargets();
  ask(dialog, async (fields) => {
    const name = fields.name.trim();
    if (!alias && aliases.some((other) => other.name === name && !other.built_in)) {
      throw new Error(`You have an alias named ${name} already.`);
    }
    addTypedTargets();
    if (targets.length === 0) throw new Error("Add at least one model.");
    return afterEdit("Saved", await send("PUT", pathOf(name), { targets }));
  });
}

byId("targets").addEventListener("click", ({ target: button }) => {
  const { move } = button.dataset;
  if (!move || button.hasAttribute("aria-disabled")) return;
  const place = targets.indexOf(button.closest("li").dataset.id);
  const [moved] = targets.splice(place, 1);
  if (move !== "out") targets.splice(place + Number(move), 0, moved);
  showTargets();
  (button.isConnected ? button : elements.target).focus(); // a row that is moved loses the focus
});

byId("add-target").addEventListener("click", addTypedTargets);
elements.target.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !elements.target.value) return;
  event.preventDefault();
  addTypedTargets();
});
byId("new-alias").addEventListener("click", () => edit(null));

onRowAction(byId("aliases"), {
  change: (name) => edit(aliases.find((alias) => alias.name === name)),

  remove(name) {
    confirmFirst("Remove", name, "Requests that name it will no longer reach its models.", async () => {
      const next = afterEdit("Removed", await send("DELETE", pathOf(name)));
      return next ?? (() => byId("new-alias").focus({ preventScroll: true })); // the focused row is about to go
    });
  },
});
