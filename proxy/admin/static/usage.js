// Tokens and estimated cost, added up by model and by client.

import { byId, html, patch } from "./dom.js";
import { count, money, sum } from "./format.js";

const COUNTS = { requests: "Requests", input_tokens: "Tokens in", output_tokens: "Tokens out" };

export function showUsage(rows, degraded) {
  const nothing = degraded ? "Earlier usage cannot be read until the store is back." : "Nothing was used in this period.";
  const unknown = "Some models have no known price. A cost marked + leaves them out.";
  patch(byId("usage"), [
    rows.length === 0 && html("p", { class: "nothing" }, nothing),
    rows.length > 0 && table("Model", "model", rows),
    rows.length > 0 && table("Client", "client", rows),
    rows.some((row) => row.cost === null) && html("p", { class: "quiet footnote" }, unknown),
  ]);
}

function table(title, field, rows) {
  const groups = new Map(rows.map((row) => [row[field], []]));
  for (const row of rows) groups.get(row[field]).push(row);
  const dearestFirst = [...groups].sort(
    ([, a], [, b]) => sum(b, "cost") - sum(a, "cost") || sum(b, "input_tokens") - sum(a, "input_tokens"),
  );
  const headings = [title, ...Object.values(COUNTS), "Cost"].map((name) => html("th", { scope: "col" }, name));
  return html(
    "table",
    { "aria-label": `Usage by ${field}` },
    html("thead", {}, html("tr", {}, headings)),
    html("tbody", {}, dearestFirst.map(([name, group]) => totals(name, group))),
    html("tfoot", {}, totals("Total", rows)),
  );
}

function totals(name, rows) {
  const cached = sum(rows, "cached_tokens");
  const hints = { input_tokens: cached > 0 && `${count(cached)} of them from the provider's cache` };
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, name),
    Object.keys(COUNTS).map((field) => html("td", { title: hints[field] }, count(sum(rows, field)))),
    html("td", {}, cost(rows)),
  );
}

function cost(rows) {
  const priced = rows.filter((row) => row.cost !== null);
  if (priced.length === 0) return html("span", { class: "quiet" }, "unknown");
  return money(sum(priced, "cost")) + (priced.length < rows.length ? "+" : "");
}
