// Starts the page: asks who the caller is, and opens a workspace for the tenant and user in the header.

import { Api, takeToken } from "./api.js";
import { fill } from "./dom.js";
import { empty, problem } from "./widgets.js";
import { createWorkspace } from "./workspace.js";

const RECHECK_MS = 10_000;
const STATES = { connecting: "Connecting…", live: "Live", reconnecting: "Reconnecting…", refused: "Access refused" };

const find = (id) => document.getElementById(id);
const main = document.querySelector("main");
const nav = document.querySelector("nav");
let access = null;
let current = new AbortController();

function showState(state) {
  fill(find("connection"), STATES[state]).dataset.state = state;
}

function beginScope() {
  current.abort();
  current = new AbortController();
  showState("connecting");
  return current.signal;
}

function openWorkspace() {
  const signal = beginScope();
  const scope = access.operator ? { tenant: find("tenant").value, user: find("user").value.trim() } : {};
  const onState = (state) => signal.aborted || showState(state);
  const api = new Api(signal, { scope, fingerprint: access.fingerprint, onRefused: recheck });
  fill(main, createWorkspace(api, { canInvoke: access.can_invoke, onState }));
}

async function start() {
  const signal = beginScope();
  access = null;
  nav.hidden = find("scope").hidden = true;
  find("user").value = "";
  fill(find("tenant"));
  fill(find("caller"));
  fill(main, empty("Loading…"));
  try {
    access = await new Api(signal).get("access");
  } catch (error) {
    if (signal.aborted) return;
    showState(error.refused ? "refused" : "");
    fill(main, problem(error.message, start), error.refused && empty("If the server printed an address with #token=…, open that one."));
    return;
  }
  nav.hidden = false;
  find("scope").hidden = !access.operator;
  fill(find("tenant"), new Option("All tenants", ""), access.tenants.map((id) => new Option(id, id)));
  fill(find("caller"), !access.operator && [access.tenant, access.user].filter(Boolean).join(" · "));
  openWorkspace();
}

/** Starts again if the caller has changed, as when someone signs out or in in another tab. */
async function recheck() {
  const { signal } = current;
  const now = await new Api(signal).get("access").catch((error) => (error.refused ? null : access));
  if (!signal.aborted && now?.fingerprint !== access?.fingerprint) start();
}

for (const button of nav.children) {
  button.addEventListener("click", () => {
    main.dataset.view = button.value;
    for (const other of nav.children) other.setAttribute("aria-pressed", other === button);
  });
}
find("tenant").addEventListener("change", () => {
  find("user").value = ""; // a user belongs to one tenant
  openWorkspace();
});
find("user").addEventListener("change", openWorkspace);
find("scope").addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("hashchange", () => takeToken() && start());
window.addEventListener("focus", recheck);
setInterval(recheck, RECHECK_MS);

takeToken();
start();
