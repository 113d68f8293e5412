// Asks a model, streams its answer as plain text, and then says who served it and at what cost.

import { mayChange, refreshNow } from "./actions.js";
import { get, streamEvents } from "./api.js";
import { byId, patch, say } from "./dom.js";
import { duration, money, plural } from "./format.js";

const form = byId("playground");
const button = form.querySelector(".primary");
let underWay = null;

async function ask({ model, prompt }) {
  const id = `playground-${Math.random().toString(36).slice(2)}`;
  const messages = [{ role: "user", content: prompt }];
  const body = { model: model.trim() || "auto", messages, stream: true, stream_options: { include_usage: true } };
  // The admin key is not accepted on /v1, so it uses a route of its own.
  const path = mayChange() ? "admin/playground" : "v1/chat/completions";
  let text = "";
  try {
    for await (const chunk of streamEvents(path, body, id, underWay.signal)) {
      text += chunk.choices?.[0]?.delta?.content ?? "";
      say(byId("answer"), text);
    }
  } catch (error) {
    say(byId("answer-error"), underWay.signal.aborted ? "Stopped." : error.message);
    if (!error.status && !underWay.signal.aborted) return say(byId("answer-facts"), "");
  }
  const request = await get(`admin/requests/${id}`).catch(() => null);
  say(byId("answer-facts"), request ? facts(request) : "The history has no record of this request.");
}

function facts({ target, key, attempts, cost, estimated, input_tokens, output_tokens, ms }) {
  const parts = [
    target,
    key && `key ${key}`,
    plural(attempts.length, "attempt"),
    plural(input_tokens + output_tokens, "token"),
    cost === null ? "price unknown" : `${estimated ? "about " : ""}${money(cost)}`,
    duration(ms),
  ];
  return parts.filter(Boolean).join(" · ");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (underWay) return underWay.abort();
  underWay = new AbortController();
  patch(button, ["Stop"]);
  for (const id of ["answer", "answer-error"]) say(byId(id), "");
  say(byId("answer-facts"), "Asking…");
  await ask(Object.fromEntries(new FormData(form)));
  underWay = null;
  patch(button, ["Send"]);
  refreshNow();
});
