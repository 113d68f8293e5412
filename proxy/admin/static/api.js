// Calls the admin API, and stores its key. URLs are relative, so the page works behind a path prefix.

const READ_TIMEOUT_MS = 8000;
const ACTION_TIMEOUT_MS = 60_000; // checking a key waits for its provider
const MAX_KEY_LENGTH = 4096; // a server rejects a much longer header without reading the key
const STORED_AS = "rotator-admin-key";

export class ApiError extends Error {
  /** `status` is 0 when there was no answer. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

// A page in a frame, as on a Space, may be denied storage. The key then lasts until the next reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let adminKey = withStorage((storage) => storage.getItem(STORED_AS)) ?? "";

export const hasKey = () => adminKey !== "";

export function setKey(key) {
  adminKey = key;
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

export const get = (path, parameters) => send("GET", withQuery(path, parameters));

export async function send(method, path, body) {
  const { response, content } = await call(method, path, body);
  return parse(await content.text()) ?? refuse(response);
}

/** Fetches a file and saves it. A plain link would not send the admin key. */
export async function download(path, parameters) {
  const { response, content } = await call("GET", withQuery(path, parameters));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(content);
  link.download = /filename="(.+)"/.exec(response.headers.get("Content-Disposition"))?.[1] ?? "";
  link.click();
  URL.revokeObjectURL(link.href);
}

function withQuery(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Yields each chunk of a streamed chat completion. Throws on an error status or event, or a broken connection. */
export async function* streamEvents(path, body, requestId, signal) {
  const response = await reaching(() => open("POST", path, body, signal, { "x-request-id": requestId }));
  if (!response.ok) refuse(response, parse(await response.text())?.error?.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ;) {
    const { value, done } = await reaching(() => reader.read());
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const chunk of lines.map((line) => line.startsWith("data:") && parse(line.slice(5)))) {
      if (chunk?.error) refuse(response, chunk.error.message);
      if (chunk) yield chunk;
    }
  }
}

async function call(method, path, body) {
  // Sending such a key would fail in a way that looks like an outage, so it is rejected here.
  if (/[^!-~]/.test(adminKey)) throw new ApiError("It has a character that no key has.", 401);
  if (adminKey.length > MAX_KEY_LENGTH) throw new ApiError("It is longer than any key.", 401);
  const signal = AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : ACTION_TIMEOUT_MS);
  const response = await reaching(() => open(method, path, body, signal));
  const content = await reaching(() => response.blob());
  return response.ok ? { response, content } : refuse(response, parse(await content.text())?.error?.message);
}

function open(method, path, body, signal, more = {}) {
  // The key goes in x-api-key, because a private Hugging Face Space uses Authorization for its own token.
  const headers = { ...(hasKey() && { "x-api-key": adminKey }), ...(body && { "Content-Type": "application/json" }) };
  return fetch(path, {
    method,
    headers: { ...headers, ...more },
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  });
}

/** Runs `work`, and turns a network failure or a timeout into an ApiError. */
async function reaching(work) {
  try {
    return await work();
  } catch (error) {
    throw new ApiError(
      error.name === "TimeoutError" ? "The proxy did not answer in time." : "The proxy is unreachable.",
    );
  }
}

function refuse({ status }, message) {
  throw new ApiError(message ?? `The proxy is unreachable: something else answered (${status}).`, status);
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
