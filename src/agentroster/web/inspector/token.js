// The caller's token. It lasts as long as the tab, and never stays in the address.

const KEY = `agentroster token ${new URL("..", import.meta.url).pathname}`;

export let token = null;
try {
  token = sessionStorage.getItem(KEY);
} catch {
  // Where storage is blocked, a token lasts until the page is reloaded.
}

/** Null forgets it. */
export function keepToken(given) {
  token = given;
  try {
    if (given) sessionStorage.setItem(KEY, given);
    else sessionStorage.removeItem(KEY);
  } catch {
    // As above.
  }
}

/** The token in an address or in its fragment, if there is one. */
export function tokenIn(address) {
  const given = /#(?:.*&)?token=([^&]+)/.exec(address)?.[1];
  return given ? new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token") : null;
}
