// The request history, with its filters and paging.

import { tell } from "./actions.js";
import { byId, html, patch } from "./dom.js";
import { plural } from "./format.js";
import { PAGE, isInUse } from "./lists.js";
import { Reader } from "./reader.js";
import { requestRow } from "./request_row.js";

const TYPING_MS = 250;

const list = byId("requests");
const reader = new Reader("admin/requests");
const cursors = []; // one for each page after the first, with the current page's last
let overview, older, typingTimer;
let isNewQuery = true;

/** True while the user is reading the list, which then stops updating. Under load a row would be gone in a second. */
const isHeld = () => !isNewQuery && (isInUse(list) || list.querySelector("details[open]") !== null);

export async function showRequests(latest) {
  overview = latest;
  const filters = { q: byId("request-search").value.trim(), status: byId("only-trouble").checked ? "trouble" : "" };
  const page = !isHeld() && (await reader.read({ ...filters, limit: PAGE, cursor: cursors.at(-1) }, overview.store));
  byId("requests-held").hidden = !isHeld();
  if (isHeld()) return reader.forget();
  if (!page) return;
  [older, isNewQuery] = [page.next, false];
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
  isNewQuery = true;
  reader.forget();
  showRequests(overview).catch((error) => tell(error.message, [], "bad"));
}

byId("request-filters").addEventListener("input", ({ target }) => {
  clearTimeout(typingTimer);
  cursors.length = 0;
  typingTimer = setTimeout(lookAgain, target.type === "search" ? TYPING_MS : 0);
});

byId("request-pages").addEventListener("click", ({ target }) => {
  if (!target.dataset.turn || target.hasAttribute("aria-disabled") || isNewQuery) return;
  if (target.dataset.turn === "Older") cursors.push(older);
  else cursors.pop();
  lookAgain();
});
