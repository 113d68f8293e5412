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

async function call(method, path, body) {
  // These would fail in a way that looks like an outage.
  if (/[^!-~]/.test(adminKey)) throw new ApiError("It has a character that no key has.", 401);
  if (adminKey.length > LONGEST_KEY) throw new ApiError("It is longer than any key.", 401);
  let response, content;
  try {
    response = await fetch(path, {
      method,
      // Not Authorization: a private Hugging Face Space takes that for itself.
      headers: { ...(hasKey() && { "x-api-key": adminKey }), ...(body && { "Content-Type": "application/json" }) },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : ACTION_TIMEOUT_MS),
    });
    content = await response.blob();
  } catch (error) {
    const late = error.name === "TimeoutError";
    throw new ApiError(late ? "The proxy did not answer in time." : "The proxy is unreachable.");
  }
  return response.ok ? { response, content } : refuse(response, parse(await content.text())?.error?.message);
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
