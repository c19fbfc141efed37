// Requests to the API, with the caller's token and the tenant and user that an operator picked.

const ROOT = new URL("..", import.meta.url);
const TOKEN_KEY = `agentroster token ${ROOT.pathname}`;
let token = null;

/** Moves a token out of the address, where history and screenshots would keep it. Says whether there was one. */
export function takeToken() {
  const given = /^#(?:.*&)?token=([^&]*)/.exec(location.hash)?.[1];
  if (given) {
    history.replaceState(null, "", location.pathname + location.search);
    token = new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token");
  }
  try {
    if (given) sessionStorage.setItem(TOKEN_KEY, token);
    else token ??= sessionStorage.getItem(TOKEN_KEY);
  } catch {
    // Where storage is blocked, the token lasts until the page is reloaded.
  }
  return Boolean(given);
}

class ApiError extends Error {
  constructor(status, body) {
    super(typeof body?.detail === "string" ? body.detail : `The server answered ${status}.`);
    this.status = status;
    this.runId = body?.run_id;
  }

  get refused() {
    return [401, 403, 409].includes(this.status);
  }
}

export class Api {
  /** `signal` ends every request of this scope, and its stream. The server refuses anyone but `fingerprint`'s caller. */
  constructor(signal, { scope, fingerprint, onRefused } = {}) {
    Object.assign(this, { signal, scope, fingerprint, onRefused });
  }

  async request(path, query = {}, { headers, ...options } = {}) {
    const url = new URL(path, ROOT);
    for (const [name, value] of Object.entries({ ...this.scope, ...query })) {
      if (value != null && value !== "") url.searchParams.set(name, value);
    }
    if (token) headers = { ...headers, Authorization: `Bearer ${token}` };
    if (this.fingerprint) headers = { ...headers, "Agentroster-Caller": this.fingerprint };
    const response = await fetch(url, { ...options, headers, signal: this.signal, cache: "no-store" }).catch(() => {
      throw new ApiError(0, { detail: "The server cannot be reached." });
    });
    if (response.ok) return response;
    const error = new ApiError(response.status, await response.json().catch(() => null));
    if (error.refused) this.onRefused?.();
    throw error;
  }

  async get(path, query) {
    return (await this.request(path, query)).json();
  }

  /** `json` is text, so that large integers reach the server as they were typed. */
  async post(path, json) {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: json };
    return (await this.request(path, {}, options)).json();
  }

  async *pages(path, limit) {
    let after = null;
    do {
      const page = await this.get(path, { after, limit });
      yield page.items;
      after = page.next;
    } while (after != null);
  }
}
