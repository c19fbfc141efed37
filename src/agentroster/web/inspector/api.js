// Requests to the API, with the caller's token and the tenant and user that an operator picked.

import { state } from "./state.js";
import { token } from "./token.js";

const ROOT = new URL("..", import.meta.url);

export class ApiError extends Error {
  /** The status is 0 if no answer came. */
  constructor(status, body) {
    super(typeof body?.detail === "string" ? body.detail : `The server answered ${status}.`);
    Object.assign(this, { status, body });
  }

  get refused() {
    return [401, 403, 409].includes(this.status);
  }
}

export class Api {
  /** `signal` ends every request. The server refuses anyone but the caller that `access` describes. */
  constructor(signal, { access, scope, checkAccess } = {}) {
    Object.assign(this, { signal, access, scope, checkAccess });
  }

  /** The tenant and user that the address names. Only an operator has the choice. */
  get picked() {
    return this.access.operator ? { tenant: state.tenant, user: state.user } : {};
  }

  /** For requests as one tenant and user, which `signal` ends too. */
  within(signal, scope = this.picked) {
    return new Api(AbortSignal.any([this.signal, signal]), { ...this, scope });
  }

  async request(path, query = {}, { headers, ...options } = {}) {
    const url = new URL(path, ROOT);
    for (const [name, given] of Object.entries({ ...this.scope, ...query })) {
      for (const value of [given].flat()) if (value != null && value !== "") url.searchParams.append(name, value);
    }
    if (token) headers = { ...headers, Authorization: `Bearer ${token}` };
    if (this.access) headers = { ...headers, "Agentroster-Caller": this.access.fingerprint };
    const response = await fetch(url, { ...options, headers, signal: this.signal, cache: "no-store" }).catch(() => {
      throw new ApiError(0, { detail: "The server cannot be reached." });
    });
    if (response.ok) return response;
    const error = new ApiError(response.status, await response.json().catch(() => null));
    if (error.refused) this.checkAccess?.();
    throw error;
  }

  async get(path, query) {
    return (await this.request(path, query)).json();
  }

  /** `json` is text, so that large integers reach the server as they were typed. */
  post(path, json) {
    return this.request(path, {}, { method: "POST", headers: { "Content-Type": "application/json" }, body: json });
  }

  async *pages(path, query) {
    let after = null;
    do {
      const page = await this.get(path, { ...query, after });
      yield page;
      after = page.next;
    } while (after != null);
  }

  /** The items of every page, up to `most`. */
  async all(path, query, most) {
    const found = [];
    for await (const { items } of this.pages(path, query)) {
      found.push(...items);
      if (found.length >= most) break;
    }
    return found.slice(0, most);
  }
}

/** A response's server-sent events. EventSource can send neither a token nor a body. */
export async function* messagesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let message = { data: [] };
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines) {
      const [, field, value] = /^([^:]*):? ?(.*)$/s.exec(line);
      if (field === "data") message.data.push(value);
      else if (field === "id" || field === "event") message[field] = value;
      else if (!line) {
        if (message.data.length) yield { event: "message", ...message, data: JSON.parse(message.data.join("\n")) };
        message = { data: [] };
      }
    }
  }
}
