// Chart drawing, and the charts of recent traffic. Plots stretch to fit, so labels are HTML, which keeps its size.

import { byId, html, patch, svg } from "./dom.js";
import { clock, count, duration, exact, percent } from "./format.js";

const HEIGHT = 100; // of a plot, in its own units; each point is one unit wide
const MIN_POINTS = 30;
const PERCENTILES = ["p50", "p95"];

export function showCharts({ series, period }) {
  // Drop leading idle points. Otherwise a new proxy's traffic would be squeezed against the right edge.
  const firstBusy = series.findIndex((point) => point.requests > 0);
  const points = series.slice(Math.max(Math.min(firstBusy, series.length - MIN_POINTS), 0));
  const step = series[1].time - series[0].time;
  const span = `in ${Math.ceil((points.length * step) / 60)} min`;
  const recent = (title, headline, { scale, marks, describe }) => {
    const tips = points.map((point) => `${clock(point.time)}: ${describe(point)}`);
    return chart({ title, headline, scale, marks, tips, from: clock(points[0].time), to: "now" }, "card");
  };
  const counts = (field) => {
    const { top, marks } = bars({ [field]: points.map((point) => point[field]) }, 4);
    return { scale: `${count(top)} per ${step} s`, marks, describe: (point) => exact(point[field]) };
  };
  const legends = PERCENTILES.map((name) =>
    html("span", { class: `legend ${name}` }, name, period.p50_ms !== null && ` ${duration(period[`${name}_ms`])}`),
  );
  patch(byId("charts"), [
    recent("Requests", `${exact(period.requests)} ${span}`, counts("requests")),
    recent("Errors", `${exact(period.errors)} · ${percent(period.errors, period.requests)}`, counts("errors")),
    recent("Latency", [...legends, ` ${span}`], latencyLines(points)),
  ]);
}

/** Builds a chart with its caption and axes. `tips` holds the tooltip of each point. */
export function chart({ title, headline, scale, marks, tips, from, to }, frame = "") {
  const width = tips.length;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title },
    svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${width}`).join("") }),
    marks,
    tips.map((tip, x) => svg("rect", { class: "column", x, width: 1, height: HEIGHT }, svg("title", {}, tip))),
  );
  return html(
    "figure",
    { class: `chart ${frame}` },
    html("figcaption", {}, html(frame ? "h2" : "h3", {}, title), html("span", { class: "quiet" }, headline)),
    html("div", { class: "axis" }, scale),
    plot,
    html("div", { class: "axis" }, html("span", {}, from), html("span", {}, to)),
  );
}

/** Returns bars and the top of their scale. `layers` maps a CSS class to values; later layers are drawn on top. */
export function bars(layers, least = 0) {
  const top = roundUp(Math.max(...Object.values(layers).flat(), least) || 1);
  const bar = (value, x) => (value ? `M${x + 0.15} ${HEIGHT}V${level(value / top)}h.7V${HEIGHT}z` : "");
  const layer = ([name, values]) => svg("path", { class: `bars ${name}`, d: values.map(bar).join("") });
  return { top, marks: Object.entries(layers).map(layer) };
}

/** Returns the p50 and p95 lines. The scale is logarithmic, so that one long wait does not flatten the rest. */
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
