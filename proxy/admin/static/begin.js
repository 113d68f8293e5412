// What to do first, while there are no provider keys.

import { hasKey } from "./api.js";
import { byId, patch } from "./dom.js";

export function showBeginning({ keys_total }) {
  byId("begin").hidden = keys_total > 0;
  const lines = [
    `curl ${new URL("v1/embeddings", location.href)}`,
    hasKey() && '-H "x-api-key: $PROXY_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d '{"model": "local/Xenova/all-MiniLM-L6-v2", "input": "Hello"}'`,
  ];
  patch(byId("first-call"), [lines.filter(Boolean).join(" \\\n  ")]);
}
