// The admin API, and the key that opens it. URLs are relative, so the page works behind a path prefix.

const READ_TIMEOUT_MS = 8000;
const ACTION_TIMEOUT_MS = 60_000; // checking a key waits for its provider
const LONGEST_KEY = 4096; // a server refuses a much longer header before it looks at it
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

/** A plain link would not carry the key. */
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

/** Yields each chunk of a streamed chat completion. Throws if it fails, or ends before it is whole. */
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
  // These would fail in a way that looks like an outage.
  if (/[^!-~]/.test(adminKey)) throw new ApiError("It has a character that no key has.", 401);
  if (adminKey.length > LONGEST_KEY) throw new ApiError("It is longer than any key.", 401);
  const signal = AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : ACTION_TIMEOUT_MS);
  const response = await reaching(() => open(method, path, body, signal));
  const content = await reaching(() => response.blob());
  return response.ok ? { response, content } : refuse(response, parse(await content.text())?.error?.message);
}

function open(method, path, body, signal, more = {}) {
  // Not Authorization: a private Hugging Face Space takes that for itself.
  const headers = { ...(hasKey() && { "x-api-key": adminKey }), ...(body && { "Content-Type": "application/json" }) };
  return fetch(path, {
    method,
    headers: { ...headers, ...more },
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  });
}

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
