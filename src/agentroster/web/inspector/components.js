// Components by tenant, as a table and a graph, with all that depends on the picked one highlighted.

import { Answer } from "./answer.js";
import { ComponentPane } from "./component.js";
import { dependentsOf, edgesOf } from "./dependencies.js";
import { fill, html } from "./dom.js";
import { count } from "./format.js";
import { drawGraph } from "./graph.js";
import { currentView } from "./header.js";
import { bind, go, link, state } from "./state.js";
import { TenantPages } from "./tenants.js";
import { empty, label, notice, pending, standing } from "./widgets.js";

const PAGE = 250;
const MAX_COMPONENTS = 10_000;
const MAX_ROWS = 300;

function pick(component, of = "") {
  go({ component, of, pane: "details" });
  document.activeElement.scrollIntoView({ block: "nearest" }); // on a small screen, the details take half of its room
}

export class ComponentsView {
  #listed = null;
  #graphed = null;

  constructor(find, api) {
    Object.assign(this, { find, api });
    this.table = new Answer(api, { load: loadTable, onChange: () => this.#draw(), pauseMs: 1000 });
    this.tenants = new TenantPages(find("table-tenants"), api);
    this.details = new ComponentPane(find, api);
    bind(find("filter"), "filter", api.signal, { typed: true });
    new ResizeObserver(() => this.#draw()).observe(find("graph"));
  }

  render() {
    this.table.ask(currentView() === "components" ? this.tenants.render() : null);
    this.find("close-component").href = link({ pane: "" });
    this.#draw();
  }

  refresh() {
    this.table.refresh();
    this.details.refresh();
  }

  hear({ kind }) {
    if (/^registry\.component_(registered|replaced|removed)$/.test(kind)) this.refresh();
  }

  /** The table and the graph are made again only when they would differ, so that the focus and a click survive. */
  #draw() {
    const table = this.table.value;
    const dependents = dependentsOf(state.component, table?.edges ?? []);
    const listed = [table?.text, state.filter, this.table.error?.message].join("\n");
    const graphed = [table?.text, state.component, this.find("graph").clientWidth].join("\n");
    if (listed !== this.#listed) this.#list();
    if (graphed !== this.#graphed) this.#graph(dependents);
    [this.#listed, this.#graphed] = [listed, graphed];
    for (const row of this.find("components").querySelectorAll("tbody tr")) {
      row.ariaCurrent = row.dataset.id === state.component ? "true" : null;
      row.dataset.dependent = dependents.has(row.dataset.id);
    }
    this.details.show(table, dependents);
  }

  #graph(dependents) {
    const table = this.table.value;
    if (!table) return fill(this.find("graph"));
    const standings = new Map(table.rows.map((row) => [row.id, overall(row)]));
    drawGraph(this.find("graph"), { standings, edges: table.edges, picked: state.component, dependents, onPick: pick });
  }

  #list() {
    const { find } = this;
    const { rows = [], tenants = [], caveat } = this.table.value ?? {};
    const wanted = state.filter.toLowerCase();
    const words = (row) => [row.id, row.description, ...row.cells.map((cell) => cell.standing)].join(" ").toLowerCase();
    const matches = rows.filter((row) => words(row).includes(wanted));
    const heading = (text) => html("th", { scope: "col", title: text }, text);
    fill(
      find("components"),
      html(
        "thead",
        {},
        html(
          "tr",
          {},
          heading("Component"),
          tenants.map((tenant) => heading(tenant || "App")),
        ),
      ),
      html(
        "tbody",
        {},
        matches.slice(0, MAX_ROWS).map((row) => tableRow(row, tenants)),
      ),
    ).hidden = !matches.length;
    fill(
      find("components-state"),
      pending(this.table) ||
        (!matches.length && empty(rows.length ? "No component matches." : "No components are registered here.")),
      this.api.access.has_tenants &&
        tenants[0] === "" &&
        notice("No tenant is known yet, so this is what the app alone has. Name one in the Tenant menu."),
      caveat && notice(caveat),
      matches.length > MAX_ROWS &&
        notice(`Showing ${MAX_ROWS} of ${count(matches.length)}. Filter to find the others.`),
    );
  }
}

async function loadTable(api, tenants, preview) {
  const tableOf = (rows, caveat) => ({
    tenants,
    rows,
    caveat,
    edges: edgesOf(rows),
    text: JSON.stringify([tenants, rows, caveat]),
  });
  const rows = [];
  for await (const { items, next } of api.pages("registry/table", { of: tenants, limit: PAGE })) {
    rows.push(...items);
    if (next == null) break;
    if (rows.length >= MAX_COMPONENTS)
      return tableOf(rows, `Only the first ${count(rows.length)} components are loaded.`);
    if (rows.length === items.length)
      preview(tableOf([...rows], `These are the first ${count(rows.length)} components. The others are loading.`));
  }
  return tableOf(rows);
}

/** One word for a component, over all the tenants shown. What all of them inherit needs none. */
function overall({ cells }) {
  const words = new Set(cells.map((cell) => cell.standing));
  if (words.size > 1) return "varies";
  return cells[0].layer === "app" && !words.has("denied") ? "" : cells[0].standing;
}

function tableRow({ id, cells }, tenants) {
  const cell = (each, place) =>
    html(
      "td",
      {},
      html("button", { type: "button", title: each.why, click: () => pick(id, tenants[place]) }, standing(each)),
    );
  return html(
    "tr",
    { "data-id": id },
    html("th", { scope: "row" }, html("button", { type: "button", title: id, click: () => pick(id) }, label(id))),
    cells.map(cell),
  );
}
