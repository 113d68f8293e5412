// One request. Its row says in a line why it was slow or refused, and opens to show each attempt.

import { html } from "./dom.js";
import { clock, duration, exact, plural, price } from "./format.js";
import { inWords } from "./words.js";

const CALLER_LEFT = 499;
const NOTABLE_WAIT_MS = 100;

const date = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const moment = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });

const hasFailed = ({ outcome }) => outcome !== "ok" && outcome !== "cancelled";

export function requestRow(request, now) {
  const { time, status, error } = request;
  const reasons = causes(request);
  const tone = error ? "bad" : reasons.length ? "warn" : "good";
  const day = date.format(time * 1000);
  return html(
    "details",
    { class: "request", "data-id": `${request.id} ${time}` },
    html(
      "summary",
      {},
      html("span", { class: "quiet when" }, day === date.format(now * 1000) ? clock(time) : day),
      // A stream that fails midway has already sent its 200, so the status alone would look like a success.
      html("span", { class: `badge ${tone}` }, error && status < 400 ? "Broke" : status),
      html("span", { class: "what" }, request.model || request.route),
      html("span", { class: "quiet who" }, request.client),
      html("span", { class: `why ${reasons.length ? tone : "quiet"}` }, reasons.join(" · ") || servedBy(request)),
      html("span", { class: "took" }, duration(request.ms)),
    ),
    html("div", { class: "inside" }, attemptTable(request.attempts), facts(request)),
  );
}

function causes({ status, error, client, wait_ms, attempts }) {
  const failures = attempts.filter(hasFailed);
  const outcomes = [...new Set(failures.map((attempt) => inWords(attempt.outcome).toLowerCase()))];
  return [
    error && inWords(status === 401 && client !== "-" ? "client_revoked" : error),
    status === CALLER_LEFT && "The caller hung up",
    wait_ms >= NOTABLE_WAIT_MS && `Waited ${duration(wait_ms)}`,
    failures.length > 0 && `${plural(failures.length, "failed attempt")}: ${outcomes.join(", ")}`,
    error && failures.at(-1)?.reason,
  ].filter(Boolean);
}

function servedBy({ key, route }) {
  if (key) return `Answered by ${key}`;
  return route === "embeddings" ? "Answered with no call of its own" : "Answered by the proxy";
}

function attemptTable(attempts) {
  if (attempts.length === 0) return html("p", {}, "No call to a provider was made for it.");
  const rows = attempts.map((attempt) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, attempt.key, html("span", { class: "quiet" }, ` · ${modelAndPurpose(attempt)}`)),
      html("td", {}, outcomeOf(attempt)),
      html("td", {}, duration(attempt.wait_ms)),
      html("td", {}, duration(attempt.ms)),
      html("td", {}, usedBy(attempt)),
    ),
  );
  const headings = ["Key", "Outcome", "Waited", "Took", "Used"].map((name) => html("th", { scope: "col" }, name));
  const head = html("thead", {}, html("tr", {}, headings));
  return html("table", { "aria-label": "Attempts" }, head, html("tbody", {}, rows));
}

const modelAndPurpose = ({ model, purpose }) => (purpose ? `${model} · ${purpose}` : model);

function usedBy({ input_tokens, output_tokens, cost, estimated }) {
  if (input_tokens + output_tokens === 0 && !cost) return "–";
  const tokens = `${estimated ? "about " : ""}${exact(input_tokens + output_tokens)} tokens`;
  return cost > 0 ? [tokens, ", ", price(cost)] : tokens;
}

function outcomeOf(attempt) {
  const { outcome, status, code, reason } = attempt;
  const shownStatus = hasFailed(attempt) && status === 200 ? "after a 200" : status;
  return [
    html("span", { class: outcome === "ok" ? "good" : "warn" }, inWords(outcome), status ? ` (${shownStatus})` : null),
    (code || reason) && html("p", { class: "quiet" }, code && html("code", {}, code), code && " ", reason),
  ];
}

function facts(request) {
  const { target, estimated, cached_tokens, cost, dropped } = request;
  const cached = cached_tokens ? ` (${exact(cached_tokens)} cached)` : "";
  const tokens = `${exact(request.input_tokens)} tokens in${cached}, ${exact(request.output_tokens)} out`;
  const parts = [
    request.id,
    moment.format(request.time * 1000),
    request.route,
    `client ${request.client}`,
    target && target !== request.model && `served by ${target}`,
    estimated ? `an estimated ${tokens}` : tokens,
    cost === null ? "price unknown" : cost > 0 && (price(cost).title || price(cost).textContent),
    request.first_output_ms !== null && `first output after ${duration(request.first_output_ms)}`,
    dropped.length > 0 && `not sent: ${dropped.join(", ")}`,
    request.error && `code ${request.error}`,
  ];
  return html("p", { class: "quiet" }, parts.filter(Boolean).join(" · "));
}
