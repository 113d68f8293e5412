// Formats numbers, money and times for display.

import { html } from "./dom.js";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const manyDollars = new Intl.NumberFormat("en", { ...short.resolvedOptions(), style: "currency", currency: "USD" });
const fewDollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumSignificantDigits: 3 });
const exactDollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumFractionDigits: 9 });
const dayAndTime = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "numeric",
  hourCycle: "h23",
});
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

export const exact = (number) => whole.format(number);

export const count = (number) => (number < 10_000 ? whole : short).format(number);

export const plural = (number, noun) => `${exact(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (part, total) => `${Number(((100 * part) / (total || 1)).toFixed(1))}%`;

export const money = (amount) =>
  (amount > 0 && amount < 0.1 ? fewDollars : amount < 10_000 ? dollars : manyDollars).format(amount);

/** Returns an element with a count. If the count is rounded, its tooltip has the exact value. */
export const figure = (number) => rounded(count(number), exact(number));

export const price = (amount) => rounded(money(amount), exactDollars.format(amount));

const rounded = (text, title) => html("span", { title: title !== text && title }, text);

export const clock = (unixSeconds) => timeOfDay.format(unixSeconds * 1000);

export const moment = (unixSeconds) => dayAndTime.format(unixSeconds * 1000);

/** Formats milliseconds. Below a minute, a non-breaking space joins the number to its unit. */
export function duration(ms) {
  if (ms < 999.5) return `${Math.round(ms)}\u00a0ms`;
  return ms < 60_000 ? `${(ms / 1000).toFixed(1)}\u00a0s` : countdown(ms / 1000);
}

export function countdown(seconds) {
  const left = Math.max(Math.ceil(seconds), 0);
  const [days, hours, minutes] = [left / 86400, (left / 3600) % 24, (left / 60) % 60].map(Math.floor);
  const two = (number) => String(number).padStart(2, "0");
  if (days) return `${days}d ${hours}h ${two(minutes)}m`;
  if (hours) return `${hours}h ${two(minutes)}m ${two(left % 60)}s`;
  return minutes ? `${minutes}m ${two(left % 60)}s` : `${left}s`;
}
