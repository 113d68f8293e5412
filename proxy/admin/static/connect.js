// The getting-started card, the proxy's base URL, and code snippets to copy.

import { copyOnClick } from "./actions.js";
import { byId, html, patch } from "./dom.js";

const root = new URL(".", location.href).href.replace(/\/$/, "");
const MESSAGES = '[{"role": "user", "content": "Hello"}]';

const python = (key, imports, ...lines) => [...key.imports, imports, "", ...lines];
const curl = (key, route, body) => [
  `curl ${root}/v1/${route} \\`,
  `  -H "x-api-key: ${key.shell}" -H 'Content-Type: application/json' \\`,
  `  -d '${body}'`,
];

// Each snippet takes NO_KEY or PROXY_KEY, which say how each language refers to the key. None contains the key itself.
const SNIPPETS = {
  "Python: openai": (key) =>
    python(
      key,
      "from openai import OpenAI",
      `client = OpenAI(base_url="${root}/v1", api_key=${key.python})`,
      `reply = client.chat.completions.create(model="auto", messages=${MESSAGES})`,
      "print(reply.choices[0].message.content)",
    ),
  "Python: anthropic": (key) =>
    python(
      key,
      "from anthropic import Anthropic",
      `client = Anthropic(base_url="${root}", api_key=${key.python})`,
      `reply = client.messages.create(model="auto", max_tokens=1024, messages=${MESSAGES})`,
      "print(reply.content[-1].text)",
    ),
  "Python: google-genai": (key) =>
    python(
      key,
      "from google import genai",
      `client = genai.Client(api_key=${key.python}, http_options={"base_url": "${root}"})`,
      'print(client.models.generate_content(model="auto", contents="Hello").text)',
    ),
  "Node: openai": (key) => [
    'import OpenAI from "openai";',
    "",
    `const client = new OpenAI({ baseURL: "${root}/v1", apiKey: ${key.node} });`,
    `const reply = await client.chat.completions.create({ model: "auto", messages: ${MESSAGES} });`,
    "console.log(reply.choices[0].message.content);",
  ],
  curl: (key) => curl(key, "chat/completions", `{"model": "auto", "messages": ${MESSAGES}}`),
  "curl: embeddings, with no provider key": (key) =>
    curl(key, "embeddings", '{"model": "local/Xenova/all-MiniLM-L6-v2", "input": "Hello"}'),
  "Any coding agent": () => [`rotator launch claude --url ${root}  # or codex, gemini, opencode, aider`],
  "Claude Code": (key) => [
    `ANTHROPIC_BASE_URL=${root} ANTHROPIC_AUTH_TOKEN="${key.shell}" \\`,
    "  ANTHROPIC_MODEL=auto ANTHROPIC_DEFAULT_HAIKU_MODEL=auto claude",
  ],
  "Codex: config.toml": (key) => [
    'model = "auto"',
    'model_provider = "rotator"',
    "",
    "[model_providers.rotator]",
    'name = "rotator"',
    `base_url = "${root}/v1"`,
    ...key.codex,
  ],
  "Gemini CLI": (key) => [`GOOGLE_GEMINI_BASE_URL=${root} GEMINI_API_KEY="${key.shell}" GEMINI_MODEL=auto gemini`],
};

const NO_KEY = { imports: [], python: '"unused"', node: '"unused"', shell: "unused", codex: [] };
const PROXY_KEY = {
  imports: ["import os"],
  python: 'os.environ["PROXY_API_KEY"]',
  node: "process.env.PROXY_API_KEY",
  shell: "$PROXY_API_KEY",
  codex: ['env_key = "PROXY_API_KEY"'],
};
let key = NO_KEY;

export function showConnecting({ keys_total, keyless }) {
  byId("begin").hidden = keys_total > 0;
  key = keyless ? NO_KEY : PROXY_KEY;
  showSnippet();
}

const showSnippet = () => patch(byId("snippet"), [SNIPPETS[byId("snippet-for").value](key).join("\n")]);

patch(byId("base-url"), [`${root}/v1`]);
patch(byId("snippet-for"), Object.keys(SNIPPETS).map((name) => html("option", {}, name)));
byId("snippet-for").addEventListener("change", showSnippet);
copyOnClick(byId("copy-url"), byId("base-url"));
copyOnClick(byId("copy-snippet"), byId("snippet"));
