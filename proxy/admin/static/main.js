// Keeps the page up to date, and decides whether it shows the dashboard, the sign-in form or an outage.

import * as api from "./api.js";
import { showBeginning } from "./begin.js";
import { showCharts } from "./charts.js";
import { byId, patch, say } from "./dom.js";
import { clock } from "./format.js";
import { onKeyAction, showKeys, tickCountdowns } from "./keys.js";
import { showRequests } from "./requests.js";
import { showStore, showSummary } from "./summary.js";
import { showUsage } from "./usage.js";

const POLL_MS = 2000;
const LONG_USAGE_MS = 30_000; // many days take more reading, and change slowly
const NOTICE_MS = 8000;

let latest = null;
let longUsage = { days: 0, rows: [], at: 0 };
let newestRound = 0;
let pollTimer, noticeTimer;

async function refresh() {
  clearTimeout(pollTimer);
  if (document.hidden) return;
  // An answer that a later round has overtaken would undo what that one shows.
  const round = ++newestRound;
  try {
    const overview = await api.overview();
    const receivedAt = performance.now();
    const usage = await usageOfPeriod(overview);
    if (round !== newestRound) return;
    // A row that moved between press and release would lose the click.
    if (!document.querySelector("main button:active:hover, main summary:active")) show(overview, usage, receivedAt);
  } catch (error) {
    if (round !== newestRound) return;
    if (error.status === 401) return askForKey(error);
    showOutage(error);
  }
  pollTimer = setTimeout(refresh, POLL_MS);
}

async function usageOfPeriod(overview) {
  const days = Number(byId("days").value);
  if (days === 1) return overview.usage;
  if (days !== longUsage.days || performance.now() - longUsage.at > LONG_USAGE_MS) {
    longUsage = { days, rows: await api.usage(days), at: performance.now() };
  }
  return longUsage.rows;
}

function show(overview, usage, receivedAt) {
  latest = overview;
  showStore(overview);
  showBeginning(overview);
  showSummary(overview);
  showCharts(overview);
  showKeys(overview, receivedAt);
  showUsage(usage, overview.store.degraded);
  showRequests(overview);
  showConnection("Live", "good");
  byId("sign-in").hidden = true;
  byId("sign-out").hidden = !api.hasKey();
  byId("dashboard").hidden = false;
}

function showConnection(text, tone, trouble = "") {
  byId("connection").className = `badge ${tone}`;
  patch(byId("connection"), [text]);
  say(byId("trouble"), trouble);
  byId("dashboard").classList.toggle("stale", trouble !== "");
}

function showOutage(error) {
  const age = latest ? ` These figures are from ${clock(latest.now)}.` : "";
  showConnection("Offline", "bad", `${error.message}${age} Trying again.`);
}

function askForKey(error) {
  say(byId("sign-in-error"), api.hasKey() ? `That key was refused. ${error.message}` : "");
  api.setKey("");
  latest = null;
  showConnection("Signed out", "");
  say(byId("store"), "");
  byId("dashboard").hidden = byId("sign-out").hidden = true;
  byId("sign-in").hidden = false;
  byId("admin-key").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("admin-key").value.trim());
  event.target.reset();
  refresh();
});

byId("sign-out").addEventListener("click", () => {
  api.setKey("");
  location.reload(); // so that no figure stays behind in the page
});

onKeyAction(async (label, action) => {
  clearTimeout(noticeTimer);
  say(byId("action-error"), "");
  try {
    await api.switchKey(label, action);
  } catch (error) {
    say(byId("action-error"), `Could not ${action} ${label}. ${error.message}`);
    noticeTimer = setTimeout(() => say(byId("action-error"), ""), NOTICE_MS);
  }
  refresh();
});

byId("days").addEventListener("change", refresh);
byId("only-trouble").addEventListener("change", () => showRequests(latest, true));
document.addEventListener("visibilitychange", () => {
  if (byId("sign-in").hidden || api.hasKey()) refresh();
});
setInterval(tickCountdowns, 250);
refresh();
