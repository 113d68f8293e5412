// Requests, errors, tokens and cost: in charts by day, and in tables by model, client and key.

import { tell } from "./actions.js";
import { download } from "./api.js";
import { bars, chart } from "./charts.js";
import { byId, html, patch } from "./dom.js";
import { count, exact, figure, money, percent, plural, price } from "./format.js";
import { Reader } from "./reader.js";

const TABLES = { model: "Model", client: "Client", key: "Key" };
const FEW_ROWS = 8;
const MAX_ROWS = 200;
const STAND_INS = { "-": "none", other: "all others" };

const reader = new Reader("admin/usage");
const opened = new Set(); // the tables that show more than a few rows
let overview, shown;

export async function showUsage(latest) {
  overview = latest;
  const days = Number(byId("days").value);
  const answer = await reader.read({ days, each: ["day", ...Object.keys(TABLES)] }, overview.store);
  if (!answer) return;
  shown = answer;
  byId("usage-incomplete").hidden = answer.complete;
  patch(byId("usage-charts"), days > 1 && answer.total.total > 0 ? dailyCharts(answer, days) : []);
  showTables();
}

function dailyCharts({ each, total }, days) {
  const byDay = new Map(each.day.map((row) => [row.day, row]));
  const dates = Array.from({ length: days }, (_, n) => new Date((overview.now - (days - 1 - n) * 86400) * 1000));
  const names = dates.map((date) => date.toISOString().slice(0, 10));
  const series = (value) => names.map((name) => (byDay.has(name) ? value(byDay.get(name)) : 0));
  const daily = (title, headline, layers, words, scale = count) => {
    const { top, marks } = bars(layers);
    const tips = names.map((name) => `${name}: ${byDay.has(name) ? words(byDay.get(name)) : "nothing"}`);
    return chart({ title, headline, scale: `${scale(top)} a day`, marks, tips, from: names[0], to: "today" });
  };
  const tokens = (row) => row.input_tokens + row.output_tokens;
  return [
    daily(
      "Total by day",
      `${count(total.total)} · ${percent(total.errors, total.total)} errors`,
      { requests: series((row) => row.total), errors: series((row) => row.errors) },
      (row) => `${plural(row.total, "request")}, ${plural(row.errors, "error")}`,
    ),
    daily(
      "Tokens by day",
      [estimateMark(total), figure(tokens(total))],
      { tokens: series(tokens) },
      (row) => `${exact(row.input_tokens)} in, ${exact(row.output_tokens)} out`,
    ),
    daily(
      "Cost by day",
      cost(total),
      { cost: series((row) => row.known_cost) },
      (row) => html("span", {}, cost(row)).textContent,
      money,
    ),
  ];
}

function showTables() {
  const { each, total, complete } = shown;
  if (total.total === 0) {
    const nothing = complete ? "Nothing was used in this period." : "Earlier usage cannot be read until the store is back.";
    return patch(byId("usage"), [html("p", { class: "nothing" }, nothing)]);
  }
  const notes = [
    "Total counts every request, served or not, as in the CSV.",
    "Costs are worked out from prices, and are not a bill.",
    total.unpriced > 0 && `The price of ${plural(total.unpriced, "request")} is unknown: a cost marked + leaves them out.`,
    total.estimated && "≈ marks an estimate, as where a provider reported no usage.",
    total.failed_attempts > 0 && "A failed attempt counts against its key even if another key then answered.",
  ];
  patch(byId("usage"), [
    ...Object.keys(TABLES).map((field) => table(field, each[field], total)),
    html("p", { class: "quiet footnote" }, notes.filter(Boolean).join(" ")),
  ]);
}

function table(field, rows, total) {
  const columns = {
    Total: (row) => figure(row.total),
    Errors: (row) => trouble(row.errors, "bad"),
    ...(field === "key" && { "Failed attempts": (row) => trouble(row.failed_attempts, "warn") }),
    "Tokens in": (row) => [estimateMark(row), inputTokens(row)],
    "Tokens out": (row) => [estimateMark(row), figure(row.output_tokens)],
    Cost: cost,
  };
  const line = (name, row) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, name),
      Object.values(columns).map((cell) => html("td", {}, cell(row))),
    );
  const name = (row) =>
    Object.hasOwn(STAND_INS, row[field]) ? html("span", { class: "quiet" }, STAND_INS[row[field]]) : row[field];
  const costliestFirst = rows.toSorted(
    (a, b) => b.known_cost - a.known_cost || b.total + b.failed_attempts - a.total - a.failed_attempts,
  );
  const listed = costliestFirst.slice(0, opened.has(field) ? MAX_ROWS : FEW_ROWS);
  const headings = [TABLES[field], ...Object.keys(columns)].map((title) => html("th", { scope: "col" }, title));
  return html(
    "div",
    { class: `by-${field}` },
    html(
      "table",
      { "aria-label": `Usage by ${field}` },
      html("thead", {}, html("tr", {}, headings)),
      html("tbody", {}, listed.map((row) => line(name(row), row))),
      html("tfoot", {}, line("All", total)),
    ),
    rows.length > FEW_ROWS &&
      html(
        "p",
        { class: "more quiet" },
        `${exact(listed.length)} of ${plural(rows.length, field)}${listed.length === MAX_ROWS ? "; the CSV has all" : ""}`,
        html("button", { "data-table": field }, opened.has(field) ? "Show fewer" : "Show more"),
      ),
  );
}

const trouble = (number, tone) => html("span", { class: number ? tone : "quiet" }, figure(number));

const estimateMark = (row) => row.estimated && html("span", { class: "quiet", title: "Partly an estimate" }, "≈");

function inputTokens({ input_tokens, cached_tokens }) {
  if (!cached_tokens) return figure(input_tokens);
  const title = `${exact(input_tokens)}, of which ${exact(cached_tokens)} came from the provider's cache`;
  return html("span", { title }, count(input_tokens));
}

function cost(row) {
  if (row.cost === null && !row.known_cost) return html("span", { class: "quiet" }, "unknown");
  return [estimateMark(row), price(row.known_cost), row.cost === null && "+"];
}

byId("days").addEventListener("change", () => showUsage(overview).catch((error) => tell(error.message, [], "bad")));

byId("usage").addEventListener("click", ({ target }) => {
  const field = target.dataset.table;
  if (!field) return;
  if (!opened.delete(field)) opened.add(field);
  showTables();
});

byId("usage-csv").addEventListener("click", () =>
  download("admin/usage", { days: byId("days").value, format: "csv" }).catch((error) =>
    tell(`Could not download the usage. ${error.message}`, [], "bad"),
  ),
);
