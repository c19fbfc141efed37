// The links to the views, and whose data they show.

import { fill } from "./dom.js";
import { NO_PLACE, bind, link, state, watch } from "./state.js";
import { token } from "./token.js";

const find = (id) => document.getElementById(id);
const nav = document.querySelector("nav");

export const currentView = () => (["components", "usage"].includes(state.view) ? state.view : "runs");

/** Without `access`, nothing of the last caller stays. */
export function showCaller(access, signal) {
  nav.hidden = !access;
  find("scope").hidden = !access?.operator;
  find("tenant").parentElement.hidden = !access?.has_tenants;
  find("sign-out").hidden = !(access && token);
  find("user").value = "";
  fill(find("tenant"));
  fill(find("caller"), !access?.operator && [access?.tenant, access?.user].filter(Boolean).join(" · "));
  for (const anchor of nav.children) anchor.removeAttribute("href");
  if (!access) return;
  watch(showViews, signal);
  if (!access.operator) return;
  watch(() => showTenants(access), signal);
  bind(find("tenant"), "tenant", signal, { also: { ...NO_PLACE, user: "" }, toField: String }); // a user belongs to one tenant
  bind(find("user"), "user", signal, { also: NO_PLACE });
}

/** A function cannot list its tenants, so the address may name one that the server has not. */
export function showTenants(access) {
  if (!access.operator) return;
  const menu = find("tenant");
  const ids = [...new Set(["", ...access.tenants, state.tenant])];
  if (ids.length === menu.length && ids.every((id, place) => id === menu[place].value)) return;
  fill(
    menu,
    ids.map((id) => new Option(id || "All tenants", id, false, id === state.tenant)),
  );
}

function showViews() {
  for (const anchor of nav.children) {
    const { view } = anchor.dataset;
    anchor.href = link({ view: view === "runs" ? "" : view, pane: "" });
    anchor.ariaCurrent = view === currentView() ? "page" : null;
  }
}

find("scope").addEventListener("submit", (event) => event.preventDefault());
