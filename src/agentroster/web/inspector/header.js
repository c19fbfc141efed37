// The links to the views, and whose data they show.

import { fill } from "./dom.js";
import { NO_PLACE, bind, go, link, state, watch } from "./state.js";
import { token } from "./token.js";

const find = (id) => document.getElementById(id);
const nav = document.querySelector("nav");
const another = new Option("Another…");

export const currentView = () => (["components", "usage"].includes(state.view) ? state.view : "runs");

/** Without `access`, nothing of the last caller stays. */
export function showCaller(access, signal) {
  nav.hidden = !access;
  find("scope").hidden = !access?.operator;
  find("tenant").parentElement.hidden = !access?.has_tenants;
  find("sign-out").hidden = !(access && token);
  find("user").value = "";
  fill(find("tenant"));
  fill(find("caller"), access && !access.operator && whoseData(access));
  for (const anchor of nav.children) anchor.removeAttribute("href");
  if (!access) return;
  watch(showViews, signal);
  if (!access.operator) return;
  watch(() => showTenants(access), signal);
  bind(find("tenant"), "tenant", signal, { also: { ...NO_PLACE, user: "" }, toField: String }); // a user belongs to one tenant
  bind(find("user"), "user", signal, { also: NO_PLACE });
}

function whoseData({ tenant, user, all_users: seesAll }) {
  return [tenant, seesAll ? "all users" : (user ?? "no user")].filter(Boolean).join(" · ");
}

/** A function cannot list its tenants, so the address may name one that the server has not, and so may the operator. */
export function showTenants(access) {
  if (!access.operator) return;
  const menu = find("tenant");
  const ids = [...new Set(["", ...access.tenants, state.tenant])];
  if (ids.length === menu.length - 1 && ids.every((id, place) => id === menu[place].value)) return;
  const options = ids.map((id) => new Option(id || "All tenants", id));
  fill(menu, options, another);
  menu.value = state.tenant;
}

function askForAnother(event) {
  if (!another.selected) return;
  event.stopImmediatePropagation(); // its value is no tenant's id
  find("tenant").value = state.tenant;
  const tenant = prompt("The id of a tenant that has not been loaded yet:")?.trim();
  if (tenant) go({ ...NO_PLACE, user: "", tenant });
}

function showViews() {
  for (const anchor of nav.children) {
    const { view } = anchor.dataset;
    anchor.href = link({ view: view === "runs" ? "" : view, pane: "" });
    anchor.ariaCurrent = view === currentView() ? "page" : null;
  }
}

find("tenant").addEventListener("change", askForAnother);
find("scope").addEventListener("submit", (event) => event.preventDefault());
