// Limits and budgets, and what is left of them.

import { html } from "./dom.js";
import { exact, figure, moment, price } from "./format.js";

const UNITS = {
  rpm: "requests/min",
  tpm: "tokens/min",
  rpd: "requests/day",
  tpd: "tokens/day",
  usd_per_day: "a day",
  usd_per_month: "a month",
};

export const quotas = (list) => html("div", { class: "quotas" }, list.map(quota));

/** Describes a key's declared limits. It is shown until the key has a state or quota of its own to show. */
export function limitsInWords(limits) {
  const amounts = Object.entries(limits).map(([name, amount]) => `${exact(amount)} ${UNITS[name]}`);
  return amounts.length ? `Declared for each model: ${amounts.join(", ")}` : "No limit seen";
}

function quota({ name, limit, left, reserved, learned, renews, models }) {
  const isMoney = name.startsWith("usd");
  const show = isMoney ? price : figure;
  // A provider may report what is left without reporting the limit.
  const amount = limit ? [show(left), " of ", show(limit)] : [show(left)];
  const unit = UNITS[name] ?? name;
  const note = (text, title) => html("span", { class: "quiet", title }, ` · ${text}`);
  return html(
    "div",
    { class: "quota" },
    html(
      "p",
      {},
      amount,
      ` ${unit} left`,
      models && note(models),
      learned && note("estimate", "From the headers of the provider's last replies"),
      reserved > 0 && html("span", { class: "quiet" }, " · ", show(reserved), " reserved"),
      renews && note(`renews ${moment(renews)}`),
      isMoney && note("estimate", "By the models' prices"),
    ),
    limit > 0 && html("progress", { max: limit, value: left, class: left < limit / 5 && "warn", "aria-label": unit }),
  );
}
