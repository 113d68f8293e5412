// What each alias stands for now, and what is left of each quota.

import { rowButton } from "./actions.js";
import { offerForEditing } from "./alias_form.js";
import { get } from "./api.js";
import { byId, html, patch, say } from "./dom.js";
import { clock, exact, moment, plural } from "./format.js";
import { quotas } from "./quotas.js";

const ASK_EVERY_MS = 10_000;
const MAX_MODELS = 50; // listed for one alias
const UNITS = { rpd: "requests", tpd: "tokens" };

let [askAt, newestRound, shownAt] = [0, 0, null];

/** Refreshes the aliases and quotas when due. It never throws, and is not awaited: model lists can be slow. */
export async function showModels(overview) {
  if (performance.now() < askAt) return;
  const round = ++newestRound;
  askAt = performance.now() + ASK_EVERY_MS;
  try {
    const [{ aliases, complete }, { models }] = await Promise.all([get("admin/models"), get("admin/quotas")]);
    if (round !== newestRound) return;
    shownAt = overview.now;
    offerForEditing(aliases);
    patch(byId("aliases"), aliases.toSorted((a, b) => b.built_in - a.built_in).map(aliasRow));
    patch(
      byId("left"),
      models.length ? models.map(quotaRow) : [html("li", { class: "nothing" }, "No model is in use yet.")],
    );
    say(
      byId("models-stale"),
      complete ? "" : "The store is unreachable, so these are only the figures that this process knows.",
    );
  } catch (error) {
    if (round !== newestRound) return;
    say(byId("models-stale"), `${error.message}${shownAt ? ` This is how it stood at ${clock(shownAt)}.` : ""}`);
  }
}

function aliasRow({ name, built_in, targets, models }) {
  const usable = models.filter(({ state }) => state !== "excluded");
  const first = usable.find(({ state, failing }) => state === "ready" && !failing);
  const isWeighted = targets && !Array.isArray(targets);
  const why = usable.length ? "No model can answer now" : "It stands for no model yet";
  const weighted = isWeighted && { off: true, hint: `${name} has weights. Edit those in rotator.toml.` };
  return html(
    "li",
    { class: "client", "data-id": name },
    html("div", {}, html("h3", {}, name), html("p", { class: "quiet" }, built_in ? "Built in" : "Yours")),
    html(
      "details",
      { class: "findings" },
      html(
        "summary",
        { class: !first && "warn" },
        first ? `${isWeighted ? "By weight, such as" : "Now"} ${first.model}` : why,
        html("span", { class: "quiet" }, ` · ${plural(usable.length, "model")}`),
      ),
      html("ol", {}, models.slice(0, MAX_MODELS).map(modelItem)),
      models.length > MAX_MODELS && html("p", { class: "quiet" }, `And ${exact(models.length - MAX_MODELS)} more.`),
    ),
    html(
      "div",
      { class: "actions" },
      !built_in && [rowButton("change", "Change", name, { ...weighted }), rowButton("remove", "Remove", name)],
    ),
  );
}

function modelItem({ model, state, reason, until, failing, cost }) {
  const trouble = [reason, until && `back ${moment(until)}`, failing && "failed when last asked"].filter(Boolean);
  const tone = state === "excluded" || !trouble.length ? "quiet" : "warn";
  const note = trouble.length ? trouble.join(", ") : `ready, ${cost}`;
  return html("li", { class: state === "excluded" && "quiet" }, model, html("span", { class: tone }, ` · ${note}`));
}

function quotaRow({ model, state, resets_at, runs_out_at, quota, budgets }) {
  const standing = {
    spent: ["warn", `Spent. Back ${moment(resets_at)}`],
    no_usable_key: ["bad", "No usable key"],
    ready: runs_out_at
      ? ["warn", `Runs out ${moment(runs_out_at)}, at this rate`]
      : ["quiet", `Resets ${moment(resets_at)}`],
  }[state];
  return html(
    "li",
    { class: "client", "data-id": model },
    html("div", {}, html("h3", {}, model), html("p", { class: standing[0] }, standing[1])),
    html(
      "div",
      { class: "findings" },
      quota.length + budgets.length === 0 && html("p", { class: "quiet" }, "No daily limit is known."),
      html("div", { class: "quotas" }, quota.map(dailyQuota)),
      quotas(budgets),
    ),
  );
}

function dailyQuota({ name, limit, left, estimated, keys_unknown }) {
  const notes = [
    estimated && "estimate",
    keys_unknown > 0 && `without ${plural(keys_unknown, "key")} of unknown limit`,
  ];
  return html(
    "div",
    { class: "quota" },
    html(
      "p",
      {},
      `${exact(left)} of ${exact(limit)} ${UNITS[name]} left`,
      notes.filter(Boolean).map((note) => html("span", { class: "quiet" }, ` · ${note}`)),
    ),
    html("progress", {
      max: limit,
      value: left,
      class: left < limit / 5 && "warn",
      "aria-label": `${UNITS[name]} left`,
    }),
  );
}

// After a change by the user, the next poll refreshes this section without waiting for ASK_EVERY_MS.
document.addEventListener("acted", () => (askAt = 0));
