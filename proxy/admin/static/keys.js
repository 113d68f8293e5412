// Each key: its state and why, when it is back, the quota left, and what can be done to it.

import { byId, html, patch } from "./dom.js";
import { count, countdown, plural } from "./format.js";
import { inWords } from "./words.js";

const STATES = {
  ready: { name: "Ready", tone: "good" },
  cooling: { name: "Cooling", tone: "warn" },
  set_aside: { name: "Set aside", tone: "bad" },
  paused: { name: "Paused", tone: "" },
};
const UNITS = { rpm: "requests/min", tpm: "tokens/min", rpd: "requests/day", tpd: "tokens/day" };
const ACTIONS = {
  pause: { name: "Pause", hint: "Send nothing with this key until it is resumed" },
  resume: { name: "Resume", hint: "Use this key again" },
  reset: { name: "Reset", hint: "Forget this key's cooldowns and try it again" },
};

let shownAt = 0;

/** `receivedAt` is by performance.now(), so a browser whose clock is wrong still counts down right. */
export function showKeys({ keys, keys_total }, receivedAt) {
  shownAt = receivedAt;
  byId("keys-card").hidden = keys_total === 0;
  patch(byId("key-count"), [(keys_total > keys.length ? `${keys.length} of ` : "") + plural(keys_total, "key")]);
  patch(byId("keys"), keys.map(keyRow));
}

export function tickCountdowns() {
  for (const timer of document.querySelectorAll("[data-seconds]")) patch(timer, [timeLeft(timer.dataset.seconds)]);
}

export function onKeyAction(handle) {
  byId("keys").addEventListener("click", ({ target }) => {
    if (target.dataset.action) handle(target.closest("li").dataset.id, target.dataset.action);
  });
}

const timeLeft = (seconds) => countdown(seconds - (performance.now() - shownAt) / 1000);

function keyRow(key) {
  const { name, tone } = STATES[key.state] ?? { name: key.state, tone: "" };
  const paused = key.state === "paused";
  const facts = [
    key.provider,
    key.group && `group ${key.group}`,
    key.priority && `priority ${key.priority}`,
    key.in_flight && `${key.in_flight} in flight`,
  ];
  const findings = [
    paused && html("p", { class: "quiet" }, "Takes no requests until it is resumed."),
    key.reason && rest(key),
    ...key.models.map(modelRow),
  ].filter(Boolean);
  return html(
    "li",
    { class: "key", "data-id": key.label },
    html("div", {}, html("h3", {}, key.label), html("p", { class: "quiet" }, facts.filter(Boolean).join(" · "))),
    html("span", { class: `badge ${tone}` }, name),
    html("div", { class: "findings" }, findings.length ? findings : html("p", { class: "quiet" }, "No limit seen")),
    html("div", { class: "actions" }, button(paused ? "resume" : "pause", key), button("reset", key)),
  );
}

function button(action, key) {
  const { name, hint } = ACTIONS[action];
  return html("button", { "data-action": action, "aria-label": `${name} ${key.label}`, title: hint }, name);
}

function modelRow(model) {
  return html(
    "div",
    { class: model.reason ? "model resting" : "model", "data-id": model.model },
    html("p", {}, model.model),
    html("div", {}, model.reason && rest(model), html("div", { class: "quotas" }, model.quota.map(quota))),
  );
}

function rest({ reason, detail, seconds_left }) {
  const timer = html("span", { role: "timer", "data-seconds": seconds_left }, timeLeft(seconds_left));
  return html(
    "div",
    { "data-id": "rest" },
    html("p", {}, html("strong", {}, inWords(reason)), " · next try in ", timer),
    detail ? html("p", { class: "quiet" }, detail) : null,
  );
}

function quota({ name, limit, left, learned }) {
  // A provider may say what is left without saying of how much.
  const amount = limit ? `${count(left)} of ${count(limit)}` : count(left);
  const text = `${amount} ${UNITS[name] ?? name} left`;
  const source = learned ? "Learned from the provider's replies" : "Declared in the configuration";
  return html(
    "div",
    { class: "quota", title: source },
    html("p", {}, text, html("span", { class: "quiet" }, learned ? " · learned" : " · declared")),
    limit > 0 && html("progress", { max: limit, value: left, class: left < limit / 5 && "warn", "aria-label": text }),
  );
}
