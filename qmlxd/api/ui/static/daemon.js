// Asking the daemon. The owner has a token from `qmlxctl ui`; anybody else has at most the API key.
// The token is in localStorage, so that a reload and a second tab are the owner's too. Only the daemon ends it.

const TOKEN = "qmlxd-token";
const KEY = "qmlxd-key";
const ANSWER_MILLISECONDS = 10_000;

export class Refusal extends Error {
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export const isOwner = () => localStorage.getItem(TOKEN) !== null;
const hasKey = () => sessionStorage.getItem(KEY) !== null;

// Keeps a key only if the daemon takes it. A header holds bytes, and the daemon compares them as UTF-8.
export async function tryKey(typed) {
  const key = Array.from(new TextEncoder().encode(typed.trim()), (byte) => String.fromCharCode(byte)).join("");
  await ask("/v1/status", { headers: { "x-api-key": key } });
  sessionStorage.setItem(KEY, key);
}

export async function send(path, { headers = {}, ...options } = {}) {
  const credentials = {};
  if (isOwner()) credentials["x-qmlxd-token"] = localStorage.getItem(TOKEN);
  if (hasKey()) credentials["x-api-key"] = sessionStorage.getItem(KEY);
  const response = await fetch(path, { ...options, headers: { ...credentials, ...headers } });
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Refusal(response.status, body.error?.message ?? `the daemon answered ${response.status}`, body.error?.code);
  }
  return response;
}

export async function ask(path, options = {}) {
  const response = await send(path, { signal: AbortSignal.timeout(ANSWER_MILLISECONDS), ...options });
  return response.json();
}

// It is 503 while the daemon starts or stops, and says which.
export async function health() {
  const response = await fetch("/health", { signal: AbortSignal.timeout(ANSWER_MILLISECONDS) });
  return response.json();
}

// A POST, since only that makes a browser name the page's origin.
export async function report(name, query = {}) {
  const token = localStorage.getItem(TOKEN);
  try {
    return await ask(`/ui/api/${name}?${new URLSearchParams(query)}`, { method: "POST" });
  } catch (error) {
    const isReplaced = localStorage.getItem(TOKEN) !== token; // by another tab
    if (error.code === "no_token" && !isReplaced) localStorage.removeItem(TOKEN);
    throw error;
  }
}

// Trades the link's token for the page's own, and takes it out of the address. False if the link is spent.
export async function enter() {
  const link = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!link) return true;
  history.replaceState(null, "", location.pathname);
  try {
    const { token } = await ask("/ui/api/enter", { method: "POST", headers: { "x-qmlxd-token": link } });
    localStorage.setItem(TOKEN, token);
    return true;
  } catch {
    return false;
  }
}

export const cancel = (id) => ask(`/v1/requests/${encodeURIComponent(id)}/cancel`, { method: "POST" });
