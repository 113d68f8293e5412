// Recent requests. A row says in a line why it was slow or refused, and opens to show each attempt.

import { byId, html, patch } from "./dom.js";
import { clock, count, duration, plural } from "./format.js";
import { inWords } from "./words.js";

const CALLER_LEFT = 499;
const NOTABLE_WAIT_MS = 100;

/** The list stands still while it is being read, unless `force`: under load, a row is gone in a second. */
export function showRequests({ recent }, force = false) {
  const list = byId("requests");
  const held = !force && list.querySelector("details[open], :focus-visible") !== null;
  byId("requests-held").hidden = !held;
  if (held) return;
  const shown = byId("only-trouble").checked ? recent.filter((request) => causes(request).length > 0) : recent;
  const nothing = recent.length ? `None among the last ${plural(recent.length, "request")}.` : "No requests yet.";
  patch(list, shown.length ? shown.map(requestRow) : [html("p", { class: "nothing" }, nothing)]);
}

function causes({ status, error, wait_ms, attempts }) {
  const failures = attempts.filter((attempt) => attempt.outcome !== "ok");
  const outcomes = [...new Set(failures.map((attempt) => inWords(attempt.outcome).toLowerCase()))];
  return [
    error && inWords(error),
    status === CALLER_LEFT && "The caller hung up",
    wait_ms >= NOTABLE_WAIT_MS && `Waited ${duration(wait_ms)}`,
    failures.length > 0 && `${plural(failures.length, "failed attempt")}: ${outcomes.join(", ")}`,
  ].filter(Boolean);
}

function requestRow(request) {
  const reasons = causes(request);
  const tone = request.error ? "bad" : reasons.length ? "warn" : "good";
  return html(
    "details",
    { class: "request", "data-id": `${request.id} ${request.time}` },
    html(
      "summary",
      {},
      html("span", { class: "quiet when" }, clock(request.time)),
      html("span", { class: `badge ${tone}` }, request.status),
      html("span", { class: "what" }, request.model || request.route),
      html("span", { class: "quiet who" }, request.client),
      html("span", { class: `why ${reasons.length ? tone : "quiet"}` }, reasons.join(" · ") || servedBy(request)),
      html("span", { class: "took" }, duration(request.ms)),
    ),
    html("div", { class: "inside" }, attemptTable(request.attempts), facts(request)),
  );
}

function servedBy({ attempts, route }) {
  if (attempts.length) return `Answered by ${attempts.at(-1).key}`;
  return route === "embeddings" ? "Answered with no call of its own" : "Answered by the proxy";
}

function attemptTable(attempts) {
  if (attempts.length === 0) return html("p", {}, "No call to a provider was made for it.");
  const rows = attempts.map(({ key, model, outcome, status, wait_ms, ms }) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, key, html("span", { class: "quiet" }, ` · ${model}`)),
      html("td", { class: outcome === "ok" ? "good" : "warn" }, inWords(outcome), status ? ` (${status})` : null),
      html("td", {}, duration(wait_ms)),
      html("td", {}, duration(ms)),
    ),
  );
  const headings = ["Key", "Outcome", "Waited", "Took"].map((name) => html("th", { scope: "col" }, name));
  const head = html("thead", {}, html("tr", {}, headings));
  return html("table", { "aria-label": "Attempts" }, head, html("tbody", {}, rows));
}

function facts(request) {
  const parts = [
    request.id,
    request.route,
    `client ${request.client}`,
    `${count(request.input_tokens)} tokens in, ${count(request.output_tokens)} out`,
    request.first_output_ms !== null && `first output after ${duration(request.first_output_ms)}`,
    request.error && `code ${request.error}`,
  ];
  return html("p", { class: "quiet" }, parts.filter(Boolean).join(" · "));
}
