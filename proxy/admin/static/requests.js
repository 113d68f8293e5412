// The history of requests: finding them, and turning its pages.

import { tell } from "./actions.js";
import { byId, html, patch } from "./dom.js";
import { plural } from "./format.js";
import { PAGE, isInUse } from "./lists.js";
import { Reader } from "./reader.js";
import { requestRow } from "./request_row.js";

const TYPING_MS = 250;

const list = byId("requests");
const reader = new Reader("admin/requests");
const cursors = []; // of the pages that were turned to, the present one last
let overview, older, typingTimer;
let isNewQuestion = true;

/** The list stands still while it is being read: under load, a row is gone in a second. */
const isHeld = () => !isNewQuestion && (isInUse(list) || list.querySelector("details[open]") !== null);

export async function showRequests(latest) {
  overview = latest;
  const filters = { q: byId("request-search").value.trim(), status: byId("only-trouble").checked ? "trouble" : "" };
  const page = !isHeld() && (await reader.read({ ...filters, limit: PAGE, cursor: cursors.at(-1) }, overview.store));
  byId("requests-held").hidden = !isHeld();
  if (isHeld()) return reader.forget();
  if (!page) return;
  [older, isNewQuestion] = [page.next, false];
  byId("requests-incomplete").hidden = page.complete;
  const rows = page.requests.map((request) => requestRow(request, overview.now));
  patch(list, rows.length ? rows : [html("p", { class: "nothing" }, whyNone(page, filters))]);
  showPager(page.kept);
}

function whyNone({ kept, complete }, { q, status }) {
  if (kept.requests === 0) return "No history is kept, since ROTATOR_HISTORY_REQUESTS is 0.";
  if (!complete) return "Earlier requests cannot be read until the store is back.";
  if (cursors.length) return "These requests are no longer kept.";
  return q || status ? "No request matches." : "No requests yet.";
}

function showPager({ requests, days }) {
  const turn = (name, possible) => html("button", { "data-turn": name, "aria-disabled": !possible && "true" }, name);
  byId("request-pages").hidden = older === null && cursors.length === 0;
  patch(byId("request-pages"), [
    html("p", { class: "quiet" }, `The last ${plural(requests, "request")} are kept, for ${plural(days, "day")}`),
    turn("Newer", cursors.length > 0),
    turn("Older", older !== null),
  ]);
}

function lookAgain() {
  isNewQuestion = true;
  reader.forget();
  showRequests(overview).catch((error) => tell(error.message, [], "bad"));
}

byId("request-filters").addEventListener("input", ({ target }) => {
  clearTimeout(typingTimer);
  cursors.length = 0;
  typingTimer = setTimeout(lookAgain, target.type === "search" ? TYPING_MS : 0);
});

byId("request-pages").addEventListener("click", ({ target }) => {
  if (!target.dataset.turn || target.hasAttribute("aria-disabled") || isNewQuestion) return;
  if (target.dataset.turn === "Older") cursors.push(older);
  else cursors.pop();
  lookAgain();
});
