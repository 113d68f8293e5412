// One key's row: its state and the reason, when its cooldown ends, its learned limits, and where it is defined.

import { rowButton } from "./actions.js";
import { html, patch } from "./dom.js";
import { countdown, plural } from "./format.js";
import { limitsInWords, quotas } from "./quotas.js";
import { CONDITIONS } from "./states.js";
import { inWords } from "./words.js";

const HINTS = {
  Pause: "Send nothing with this key until it is resumed",
  Resume: "Use this key again",
  Reset: "Forget this key's cooldowns, and all that was learned of it",
  Check: "Ask the provider whether it knows this key, at no cost",
};

/** Builds a key's row. `receivedAt` is from performance.now(), so countdowns are right even if the clock is wrong. */
export function keyRow(key, isShared, receivedAt) {
  const [badge, tone] = CONDITIONS[key.condition];
  const paused = key.state === "paused";
  const facts = [
    key.provider,
    key.group && `group ${key.group}`,
    key.priority && `priority ${key.priority}`,
    key.in_flight && `${key.in_flight} in flight`,
  ];
  const findings = [
    paused && quiet(isShared ? "Takes no requests until it is resumed." : "Paused in this process. No other is sure to know."),
    key.reason && cause(key, receivedAt),
    key.quota.length > 0 && quotas(key.quota),
    ...key.models.map((model) => modelRow(model, receivedAt)),
    key.models_omitted > 0 && quiet(`And ${plural(key.models_omitted, "more model")}.`),
    key.other_models === "ready" && key.state !== "ready" && quiet("Ready for other models, as far as is known."),
  ].filter(Boolean);
  return html(
    "li",
    { class: key.attention ? "key attention" : "key", "data-id": key.label },
    html("div", {}, html("h3", {}, key.label), quiet(facts.filter(Boolean).join(" · ")), source(key.source)),
    html("span", { class: `badge ${tone}` }, badge),
    html("div", { class: "findings" }, findings.length ? findings : quiet(limitsInWords(key.limits))),
    html(
      "div",
      { class: "actions" },
      [paused ? "Resume" : "Pause", "Reset", "Check"].map((name) =>
        rowButton(name.toLowerCase(), name, key.label, { hint: HINTS[name] }),
      ),
      rowButton("remove", "Remove", key.label, {
        hint: key.not_removable ?? "Take this key out of its file",
        off: key.not_removable !== null,
      }),
    ),
  );
}

export function tickCountdowns() {
  for (const timer of document.querySelectorAll("[data-until]")) patch(timer, [timeLeft(timer.dataset.until)]);
}

const timeLeft = (until) => countdown((until - performance.now()) / 1000);

const quiet = (text) => html("p", { class: "quiet" }, text);

function source({ kind, file, line, variable, position }) {
  const place = {
    file: () => `${file.split(/[\\/]/).at(-1)} line ${line}`,
    environment: () => "Environment",
    settings: () => "rotator.toml or ROTATOR_PROVIDERS",
    none: () => "No key is sent",
  }[kind]();
  const text = [place, variable, position && `item ${position}`].filter(Boolean).join(", ");
  return html("p", { class: "quiet source", title: file }, text);
}

function modelRow(model, receivedAt) {
  return html(
    "div",
    { class: model.state === "ready" ? "model" : "model held", "data-id": model.model },
    html("p", {}, model.model),
    html(
      "div",
      {},
      model.reason && cause(model, receivedAt),
      model.outage && html("p", { class: "warn" }, "The provider is unreachable, or failing on this model."),
      model.pace && learned(`Paced at about ${model.pace}`),
      model.shared_account && learned(`Seems to share one account, that of ${model.shared_account}, with other keys`),
      quotas(model.quota),
    ),
  );
}

const learned = (text) => html("p", {}, text, html("span", { class: "quiet" }, " · learned"));

function cause({ condition, reason, detail, seconds_left, only_for, in_doubt }, receivedAt) {
  const until = receivedAt + 1000 * seconds_left;
  return html(
    "div",
    { "data-id": "cause" },
    html(
      "p",
      {},
      html("strong", {}, inWords(reason)),
      ["on_trial", "paused"].includes(condition) && " when last tried",
      only_for && ` for the client ${only_for}`,
      seconds_left > 0 && [" · next try in ", html("span", { role: "timer", "data-until": until }, timeLeft(until))],
    ),
    detail ? quiet(detail) : null,
    in_doubt && quiet("This is not certain, so it is tried sooner if no other key is free."),
  );
}
