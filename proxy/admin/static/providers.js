// Each provider: its keys by state, and the budgets that they all draw on.

import { confirmFirst, onRowAction, rowButton, tell } from "./actions.js";
import { send } from "./api.js";
import { byId, html, patch, svg } from "./dom.js";
import { exact, plural } from "./format.js";
import { quotas } from "./quotas.js";
import { STATES } from "./states.js";

export function showProviders({ providers, configuration }) {
  patch(
    byId("providers"),
    providers.map((provider) => providerCard(provider, configuration)),
  );
}

function providerCard({ name: provider, keys, counts, quota }, { removable_servers }) {
  const present = STATES.filter(({ state }) => counts[state] > 0);
  const troubled = counts.attention > 0 ? [{ state: "attention", name: "Needing attention", tone: "warn" }] : [];
  const link = ({ state, name }) =>
    html(
      "a",
      { href: "#keys-card", "data-state": state, "data-provider": provider },
      `${exact(counts[state])} ${name.toLowerCase()}`,
    );
  return html(
    "div",
    { class: "card provider", "data-id": provider },
    html("h2", {}, provider, html("span", { class: "quiet" }, plural(keys, "key"))),
    bar(present, counts, keys),
    html(
      "ul",
      {},
      [...present, ...troubled].map((part) => html("li", { class: part.tone, "data-id": part.state }, link(part))),
    ),
    quotas(quota),
    removable_servers.includes(provider) && html("p", {}, rowButton("remove", "Remove server", provider)),
  );
}

/** Draws the bar of keys by state. Each part has a minimum width, so one key among thousands is still visible. */
function bar(present, counts, keys) {
  let end = 0;
  const parts = present.map(({ state, tone }) => {
    const [x, width] = [end, Math.max(counts[state] / keys, 0.02)];
    end += width;
    return svg("rect", { class: tone, x, width, height: 1 });
  });
  return svg("svg", { viewBox: `0 0 ${end} 1`, preserveAspectRatio: "none", "aria-hidden": "true" }, parts);
}

onRowAction(byId("providers"), {
  remove(name) {
    confirmFirst("Remove", name, "Its address and its keys are deleted from your key file.", async () => {
      const { file, notes } = await send("DELETE", `admin/servers/${encodeURIComponent(name)}`);
      tell(`Removed ${name} from ${file}.`, notes);
    });
  },
});
