// Requests, errors and latency over time. Each plot stretches to fit, so its labels are HTML and keep their size.

import { byId, html, patch, svg } from "./dom.js";
import { clock, count, duration, percent, sum } from "./format.js";

const HEIGHT = 100; // of a plot, in its own units; each point is one unit wide
const FEWEST_POINTS = 30;
const PERCENTILES = ["p50", "p95"];

export function showCharts({ series }) {
  // A proxy that has just started would have all of its traffic squeezed against the right edge.
  const firstBusy = series.findIndex((point) => point.requests > 0);
  const points = series.slice(Math.max(Math.min(firstBusy, series.length - FEWEST_POINTS), 0));
  const step = series[1].time - series[0].time;
  const minutes = Math.round((points.length * step) / 60);
  const [requests, errors] = [sum(points, "requests"), sum(points, "errors")];
  // The last point is still filling, and may hold a single request.
  const answered = points.filter((point) => point.p50_ms !== null);
  const latest = answered.findLast((point) => point !== points.at(-1)) ?? answered[0];
  const legends = PERCENTILES.map((name) =>
    html("span", { class: `legend ${name}` }, latest ? `${name} ${duration(latest[`${name}_ms`])}` : name),
  );
  patch(byId("charts"), [
    chart("Requests", `${count(requests)} in ${minutes} min`, points, bars(points, "requests", step)),
    chart("Errors", `${count(errors)} · ${percent(errors, requests)}`, points, bars(points, "errors", step)),
    chart("Latency", legends, points, latencyLines(points)),
  ]);
}

function chart(title, headline, points, { scale, marks, describe }) {
  const width = points.length;
  const columns = points.map((point, x) => {
    const tooltip = svg("title", {}, `${clock(point.time)}: ${describe(point)}`);
    return svg("rect", { class: "column", x, width: 1, height: HEIGHT }, tooltip);
  });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title} over time` },
    svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${width}`).join("") }),
    marks,
    columns,
  );
  return html(
    "figure",
    { class: "card chart" },
    html("figcaption", {}, html("h2", {}, title), html("span", { class: "quiet" }, headline)),
    html("div", { class: "axis" }, scale),
    plot,
    html("div", { class: "axis" }, html("span", {}, clock(points[0].time)), html("span", {}, "now")),
  );
}

function bars(points, field, step) {
  const top = roundUp(Math.max(...points.map((point) => point[field]), 4));
  const bar = (point, x) => (point[field] ? `M${x + 0.15} ${HEIGHT}V${level(point[field] / top)}h.7V${HEIGHT}z` : "");
  return {
    scale: `${count(top)} per ${step} s`,
    marks: svg("path", { class: `bars ${field}`, d: points.map(bar).join("") }),
    describe: (point) => count(point[field]),
  };
}

/** On a log scale, or one long wait would flatten everything else. */
function latencyLines(points) {
  const all = points.flatMap((point) => (point.p50_ms === null ? [] : [point.p50_ms, point.p95_ms]));
  const top = roundUp(Math.max(...all, 10));
  const bottom = 10 ** Math.floor(Math.log10(Math.max(Math.min(...all, top / 10), 1)));
  const y = (ms) => level(Math.log(Math.max(ms / bottom, 1)) / Math.log(top / bottom));
  const line = (name) => {
    const values = points.map((point) => point[`${name}_ms`]);
    // The line breaks where nothing was answered. "h0" draws a point that has no neighbour as a dot.
    const moves = values.map((ms, x) =>
      ms === null ? "" : `${x === 0 || values[x - 1] === null ? "M" : "L"}${x + 0.5} ${y(ms)}h0`,
    );
    return svg("path", { class: `line ${name}`, d: moves.join("") });
  };
  return {
    scale: all.length ? `${duration(bottom)} to ${duration(top)}, log scale` : "No answers in this period",
    marks: [line("p95"), line("p50")],
    describe: ({ p50_ms, p95_ms }) =>
      p50_ms === null ? "no answers" : `p50 ${duration(p50_ms)}, p95 ${duration(p95_ms)}`,
  };
}

const level = (share) => (HEIGHT * (1 - share)).toFixed(1);

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * magnitude >= value);
}
