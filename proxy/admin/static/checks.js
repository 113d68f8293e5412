// Checking many keys at once, with progress, and showing what was found.

import { mayChange, refuseChange } from "./actions.js";
import { send } from "./api.js";
import { byId, html, patch } from "./dom.js";
import { exact, plural } from "./format.js";

const AT_ONCE = 50;
const MAX_LISTED = 50;

// The wording and tone of each finding, worst first.
export const FINDINGS = {
  rejected: ["is rejected.", "bad"],
  "out of credit": ["is out of credit.", "bad"],
  spent: ["is spent for now.", "warn"],
  limited: ["is rate limited.", "warn"],
  "cannot be told": ["could not be checked.", "warn"],
  works: ["works.", "good"],
};

let lastInLine = Promise.resolve();

/** Checks the keys with these labels, or all keys. It waits for a check that is under way. */
export const checkKeys = (labels) => (lastInLine = lastInLine.then(() => run(labels)));

async function run(labels) {
  const findings = [];
  let total = labels?.length ?? Infinity;
  byId("checks").hidden = false;
  byId("checks").scrollIntoView({ block: "nearest" });
  try {
    for (let start = 0; start < total; start += AT_ONCE) {
      showProgress(start, total);
      const which = labels ? { labels: labels.slice(start, start + AT_ONCE).join(",") } : { start, limit: AT_ONCE };
      const reply = await send("POST", `admin/checks?${new URLSearchParams(which)}`);
      findings.push(...reply.findings);
      total = labels ? total : reply.total;
    }
    showFindings(findings);
  } catch (error) {
    showFindings(findings, `The rest were not checked. ${error.message}`);
  }
  document.dispatchEvent(new Event("keys-changed"));
}

function showProgress(done, total) {
  const isKnown = total < Infinity;
  patch(byId("checks"), [
    html("p", {}, isKnown ? `Checking keys: ${exact(done)} of ${exact(total)}…` : "Checking keys…"),
    html("progress", { max: isKnown && total, value: isKnown && done, "aria-label": "Keys checked" }),
  ]);
}

function showFindings(findings, trouble = null) {
  const groups = Object.keys(FINDINGS).map((name) => [name, findings.filter(({ finding }) => finding === name)]);
  const counts = groups.filter(([, some]) => some.length).map(([name, some]) => `${name}: ${exact(some.length)}`);
  const listed = groups.flatMap(([name, some]) => (name === "works" ? [] : some));
  const item = ({ key, finding, reason }) =>
    html("li", {}, html("span", { class: FINDINGS[finding][1] }, `${key} ${FINDINGS[finding][0]} `), reason);
  patch(byId("checks"), [
    html("p", {}, html("strong", {}, `Checked ${plural(findings.length, "key")}. `), counts.join(" · ")),
    trouble && html("p", { class: "bad" }, trouble),
    html("ul", {}, listed.slice(0, MAX_LISTED).map(item)),
    listed.length > MAX_LISTED && html("p", { class: "quiet" }, `And ${exact(listed.length - MAX_LISTED)} more.`),
  ]);
}

byId("check-keys").addEventListener("click", () => (mayChange() ? checkKeys() : refuseChange()));
