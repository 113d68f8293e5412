// Keeps the page up to date, and decides whether it shows the dashboard, the sign-in form or an outage.

import { showAccess } from "./actions.js";
import { showAdding } from "./adding.js";
import * as api from "./api.js";
import { showCharts } from "./charts.js";
import { clientQuery, showClients } from "./clients.js";
import { showConnecting } from "./connect.js";
import { byId, patch, say } from "./dom.js";
import { clock } from "./format.js";
import { tickCountdowns } from "./key_row.js";
import { keyQuery, showKeys } from "./keys.js";
import { keepingStill } from "./lists.js";
import { showModels } from "./models.js";
import "./playground.js";
import { showProviders } from "./providers.js";
import { showRequests } from "./requests.js";
import { showConfiguration, showStore, showSummary } from "./summary.js";
import { showUsage } from "./usage.js";

const POLL_MS = 2000;
// The overview of a large pool is slow to build, so the pause between polls grows with the response time.
const PAUSE_FACTOR = 10;
const MAX_POLL_MS = 10_000;

let latest = null;
let newestRound = 0;
let pollTimer;

async function refresh() {
  clearTimeout(pollTimer);
  if (document.hidden) return;
  // Rounds are numbered so that a late reply cannot overwrite what a newer round has shown.
  const round = ++newestRound;
  let pause = POLL_MS;
  try {
    const [query, askedAt] = [keyQuery(), performance.now()];
    const overview = await api.get("admin/overview", query);
    const receivedAt = performance.now();
    pause = Math.min(Math.max(POLL_MS, PAUSE_FACTOR * (receivedAt - askedAt)), MAX_POLL_MS);
    const clients = await api.get("admin/clients", clientQuery());
    if (round !== newestRound) return;
    keepingStill(() => {
      showFrame(overview);
      showKeys(overview, query, receivedAt);
      showProviders(overview);
      showClients(clients);
    });
    showModels(overview);
    await Promise.all([showUsage(overview), showRequests(overview)]);
  } catch (error) {
    if (round !== newestRound) return;
    if (error.status === 401) return askForKey(error);
    showOutage(error);
  }
  if (round === newestRound) pollTimer = setTimeout(refresh, pause);
}

function showFrame(overview) {
  latest = overview;
  showAccess(overview);
  showStore(overview);
  showConfiguration(overview);
  showConnecting(overview);
  showAdding(overview);
  showSummary(overview);
  showCharts(overview);
  if (overview.store.degraded) showConnection("Degraded", "warn");
  else showConnection("Live", "good");
  byId("sign-in").hidden = true;
  byId("dashboard").hidden = byId("sections").hidden = false;
}

function showConnection(text, tone, trouble = "") {
  byId("connection").className = `badge ${tone}`;
  patch(byId("connection"), [text]);
  say(byId("trouble"), trouble);
  byId("sign-out").hidden = !api.hasKey(); // in an outage too, since the key may be its cause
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
  byId("dashboard").hidden = byId("sections").hidden = true;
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

document.addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => {
  if (byId("sign-in").hidden || api.hasKey()) refresh();
});
setInterval(tickCountdowns, 250);
refresh();
