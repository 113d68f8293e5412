// The admin API, and the key that opens it. URLs are relative, so the page works behind a path prefix.

const TIMEOUT_MS = 8000;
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

export const overview = () => call("GET", "admin/overview");

export const usage = async (days) => (await call("GET", `admin/usage?days=${days}`)).usage;

export const switchKey = (label, action) => call("POST", `admin/keys/${encodeURIComponent(label)}/${action}`);

async function call(method, path) {
  // fetch throws on such a header, which would look like an outage.
  if (/[^!-~]/.test(adminKey)) throw new ApiError("It has a character that no key has.", 401);
  let response, text;
  try {
    response = await fetch(path, {
      method,
      // Not Authorization: a private Hugging Face Space takes that for itself.
      headers: hasKey() ? { "x-api-key": adminKey } : {},
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await response.text();
  } catch (error) {
    const late = error.name === "TimeoutError";
    throw new ApiError(late ? "The proxy did not answer in time." : "The proxy is unreachable.");
  }
  const body = parse(text);
  if (response.ok && body) return body;
  const message = body?.error?.message ?? `The proxy is unreachable: something else answered (${response.status}).`;
  throw new ApiError(message, response.status);
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
