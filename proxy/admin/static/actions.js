// The parts that every action shares: row buttons, dialogs, and the banner that reports the outcome.

import { byId, html, patch, say } from "./dom.js";

const OUTCOME_MS = 8000;
const COPIED_MS = 2000;
const READ_ONLY =
  "Read only: the proxy key changes nothing. To make changes, set ROTATOR_ADMIN_KEY beside PROXY_API_KEY, " +
  "and sign in with it.";

let outcomeTimer;
let isReadOnly = false;
const underWay = new Set();

/** Asks main.js to poll at once. */
export const refreshNow = () => document.dispatchEvent(new Event("refresh"));

/** Polls at once after a change by the user, including the sections that are normally polled less often. */
export function refreshAll() {
  document.dispatchEvent(new Event("acted"));
  refreshNow();
}

export const mayChange = () => !isReadOnly;

export const refuseChange = () => tell(READ_ONLY, [], "warn");

/** Shows a message in the outcome banner. A success hides itself; anything else stays until it is dismissed. */
export function tell(message, notes = [], tone = notes.length ? "warn" : "good") {
  clearTimeout(outcomeTimer);
  const text = html("p", {}, [message, ...notes].join(" "));
  const dismiss = html("button", {}, "Dismiss");
  dismiss.onclick = () => byId("outcome").replaceChildren();
  byId("outcome").replaceChildren(html("div", { class: `banner ${tone}` }, text, dismiss));
  if (tone === "good") outcomeTimer = setTimeout(dismiss.onclick, OUTCOME_MS);
}

/** Shows whether the key in use is read-only, and marks the buttons to match. Rows built later do the same. */
export function showAccess({ read_only }) {
  isReadOnly = read_only;
  say(byId("read-only"), isReadOnly ? READ_ONLY : "");
  for (const button of document.querySelectorAll("[data-changes]")) {
    button.ariaDisabled = isReadOnly ? "true" : null;
  }
}

/** Builds a row's action button. It uses `aria-disabled`, because `disabled` would take the focus away. */
export function rowButton(action, name, subject, { hint, off = false } = {}) {
  if (isReadOnly) [hint, off] = [READ_ONLY, true];
  const attributes = { "data-action": action, "aria-label": `${name} ${subject}`, "aria-disabled": off && "true" };
  return html("button", { ...attributes, title: hint }, name);
}

/** Calls `handlers[action](id)` for the buttons in a list's rows. */
export function onRowAction(list, handlers) {
  list.addEventListener("click", async ({ target, detail: clicks }) => {
    const { action } = target.dataset;
    // The second click of a double click would hit the button that replaced this one, such as Resume for Pause.
    if (!action || clicks > 1) return;
    if (target.hasAttribute("aria-disabled")) return tell(target.title, [], "warn");
    const { id } = target.closest("[data-id]").dataset;
    if (underWay.has(target)) return;
    underWay.add(target);
    try {
      await handlers[action](id);
    } catch (error) {
      tell(`Could not ${action} ${id}. ${error.message}`, [], "bad");
    }
    underWay.delete(target);
    refreshAll();
  });
}

/**
 * Opens a dialog. If `submit(fields)` succeeds, the dialog closes and its form is reset; otherwise it shows the error.
 * `submit` may return a function, which is called after the dialog closes.
 */
export function ask(dialog, submit) {
  if (isReadOnly) return refuseChange();
  const form = dialog.querySelector("form");
  const [errorLine, button] = [form.querySelector("[role=alert]"), form.querySelector(".primary")];
  if (errorLine) say(errorLine, "");
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (button.hasAttribute("aria-disabled")) return;
    button.setAttribute("aria-disabled", "true");
    try {
      const next = await submit(Object.fromEntries(new FormData(form)));
      dialog.close();
      next?.();
    } catch (error) {
      if (dialog.open) say(errorLine, error.message);
      else tell(error.message, [], "bad");
    }
    button.removeAttribute("aria-disabled");
    refreshAll();
  };
  for (const cancel of form.querySelectorAll("[data-closes]")) cancel.onclick = () => dialog.close();
  dialog.onclose = () => dialog.open || form.reset();
  dialog.showModal();
}

export function confirmFirst(verb, subject, consequence, act) {
  patch(byId("confirm-title"), [`${verb} ${subject}?`]);
  patch(byId("confirm-text"), [consequence]);
  patch(byId("confirm-yes"), [verb]);
  ask(byId("confirm"), act);
}

/** Makes the button copy the text of `source`. With no clipboard, as on plain HTTP, it selects the text instead. */
export function copyOnClick(button, source) {
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
      patch(button, ["Copied"]);
      setTimeout(() => patch(button, ["Copy"]), COPIED_MS);
    } catch {
      getSelection().selectAllChildren(source);
    }
  };
}

/** Shows what to paste into a Space's settings, in place of something that a restart would lose. */
export function showSecrets({ secrets, notes, key }) {
  const line = (label, text) => {
    const [source, button] = [
      html("code", {}, text),
      html("button", { type: "button", "aria-label": `Copy ${label}` }, "Copy"),
    ];
    copyOnClick(button, source);
    return html("div", {}, html("strong", {}, label), html("p", { class: "line-up" }, source, button));
  };
  const lines = Object.entries(secrets).flatMap(([name, value]) => [line("Name", name), line("Value", value)]);
  byId("secret-list").replaceChildren(...lines, ...(key ? [line("The client's key", key)] : []));
  patch(byId("secret-notes"), [notes.join(" ")]);
  ask(byId("secrets"), () => {});
  byId("secrets").onclose = () => byId("secret-list").replaceChildren();
}

// Touch screens have no hover, so a tap shows the tooltip: an exact figure, or the values of a chart's column.
document.addEventListener("click", ({ target }) => {
  if (target.closest("button, a, summary")) return;
  const tip = target.closest("[title]")?.title ?? target.querySelector(":scope > title")?.textContent;
  if (tip) tell(tip);
});
