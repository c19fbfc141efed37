// Starts the page: asks who the caller is, keeps asking, and gives each caller a workspace of its own.

import { Api } from "./api.js";
import { noteConnection } from "./connection.js";
import { fill } from "./dom.js";
import { showCaller, showTenants } from "./header.js";
import { signInForm } from "./signin.js";
import { NOTHING, followAddress, go, state } from "./state.js";
import { keepToken, token, tokenIn } from "./token.js";
import { empty, problem } from "./widgets.js";
import { openWorkspace } from "./workspace.js";

const RECHECK_MS = 5000;
const SILENT_AFTER_MS = 4000;
const GIVE_UP_AFTER_MS = 30_000;

const main = document.querySelector("main");
let access; // null once the server has refused
let lastCaller = null;
let session = new AbortController();
let checking = null;

function begin(now) {
  session.abort();
  session = new AbortController();
  access = now;
  if (access && lastCaller && access.fingerprint !== lastCaller) go(NOTHING, { replace: true });
  lastCaller = access?.fingerprint ?? lastCaller;
  showCaller(access, session.signal);
  noteConnection({ stream: access === null ? "refused" : "connecting" });
  if (access) openWorkspace(main, new Api(session.signal, { access, checkAccess: check }));
  else fill(main, empty("Loading…"));
}

/** Notices a server that is away or frozen, and a caller who has changed, as when someone signs in in another tab. */
async function check() {
  if (checking) return;
  const own = (checking = new AbortController());
  const timers = [
    setTimeout(() => noteConnection({ server: "silent" }), SILENT_AFTER_MS),
    setTimeout(() => own.abort(), GIVE_UP_AFTER_MS),
  ];
  own.signal.addEventListener("abort", () => timers.forEach(clearTimeout));
  const found = await new Api(own.signal).get("access").catch((error) => error);
  if (own !== checking) return;
  checking = null;
  if (own.signal.aborted) return; // it stays silent
  own.abort();
  noteConnection({ server: [0, 502, 504].includes(found.status) ? "away" : "" });
  if (found.refused) refuse(found);
  else if (found instanceof Error) access ?? fill(main, problem(found.message, check));
  else if (found.fingerprint !== access?.fingerprint) begin(found);
  else showTenants(Object.assign(access, found));
}

function refuse(error) {
  if (access === null && main.querySelector("form")) return;
  begin(null);
  fill(main, signInForm(error, { hadToken: Boolean(token), onToken: signIn }));
}

function signIn(given) {
  keepToken(given);
  checking?.abort();
  checking = null;
  begin(undefined);
  check();
}

/** An address that brings only a token, as a restarted server prints it, leaves the page where it was. */
function takeToken() {
  const given = tokenIn(location.hash);
  const bringsMore = location.hash.includes("&");
  const before = state;
  if (given) signIn(given);
  followAddress();
  if (given) go(bringsMore ? {} : before, { replace: true });
}

document.getElementById("sign-out").addEventListener("click", () => {
  signIn(null);
  go(NOTHING, { replace: true });
});
window.addEventListener("hashchange", takeToken);
window.addEventListener("focus", check);
setInterval(check, RECHECK_MS);

begin(undefined);
takeToken();
check();
