// The components that the scope sees: their list, and what is known of the one that is picked.

import { fill, html } from "./dom.js";
import { count, kindOf, nameOf, plain } from "./format.js";
import { drawGraph, edgesOf } from "./graph.js";
import { Rows } from "./rows.js";
import { throttled } from "./throttle.js";
import { code, empty, facts, label, problem, section } from "./widgets.js";

const PAGE = 500;
const MAX_COMPONENTS = 10_000;
const MAX_LINKS = 100;

const layer = (name) => html("span", { class: "layer", "data-layer": name }, name);

export class ComponentsPane {
  #all = [];
  #edges = [];
  #cut = false;
  refresh = throttled(() => this.#load(), 1000);

  constructor(find, api, { onLoad }) {
    Object.assign(this, { find, api, onLoad });
    this.rows = new Rows(find("components"), {
      height: 32,
      draw: (item) => ({ cells: [label(item.id), layer(item.layer)], attributes: { title: item.id } }),
      onSelect: (item) => this.#open(item.id),
    });
    fill(find("components-state"), empty("Loading…"));
    find("filter").addEventListener("input", () => this.#list());
  }

  hear({ kind }) {
    if (kind.startsWith("registry.component_")) this.refresh();
  }

  async #load() {
    const all = [];
    try {
      for await (const items of this.api.pages("registry/components", PAGE)) {
        all.push(...items.map((item) => ({ ...item, key: item.id })));
        if (all.length > MAX_COMPONENTS) break;
      }
    } catch (error) {
      for (const id of ["components-state", "try-hint"]) fill(this.find(id), problem(error.message, this.refresh)).hidden = false;
      return;
    }
    this.#cut = all.length > MAX_COMPONENTS;
    this.#all = all.slice(0, MAX_COMPONENTS);
    this.#edges = edgesOf(this.#all);
    this.#list();
    this.#open(this.#all.find(({ id }) => id === this.rows.selected)?.id ?? null);
    this.onLoad(this.#all);
  }

  #list() {
    const wanted = this.find("filter").value.trim().toLowerCase();
    const matches = (item) => `${item.id} ${item.layer} ${item.metadata.description ?? ""}`.toLowerCase().includes(wanted);
    this.rows.show(this.#all.filter(matches));
    fill(
      this.find("components-state"),
      this.#cut && html("p", { class: "notice" }, `Only the first ${count(MAX_COMPONENTS)} components are shown.`),
      !this.rows.items.length && empty(this.#all.length ? "No component matches." : "No components are registered here."),
    );
  }

  async #open(id) {
    const pane = this.find("component");
    this.rows.selected = id;
    this.rows.show();
    drawGraph(this.find("graph"), this.#all, this.#edges, id, (other) => this.#open(other));
    if (!id) return fill(pane, empty("Pick a component to see where it comes from."));
    if (pane.contains(document.activeElement)) pane.focus(); // the link that has the focus is about to go
    const shown = await this.api.get(`registry/components/${kindOf(id)}/${encodeURIComponent(nameOf(id))}`).then(
      (record) => this.#describe(record),
      (error) => problem(error.message, () => this.#open(id)),
    );
    if (id === this.rows.selected) fill(pane, html("h2", {}, label(id)), shown);
  }

  #describe({ id, metadata: { description, ...metadata }, ...record }) {
    const link = (other) => html("button", { type: "button", click: () => this.#open(other) }, label(other));
    const links = (title, ids) =>
      ids.length > 0 &&
      section(title, html("p", { class: "links" }, ids.slice(0, MAX_LINKS).map(link), ids.length > MAX_LINKS && "…"));
    return [
      description && html("p", {}, plain(description)),
      facts({
        Layer: layer(record.layer),
        Shadows: record.shadows.join(", "),
        Lifetime: record.lifetime,
        Required: record.required ? "yes" : null,
        "Shared by": record.shared_by,
        Why: record.why,
        Emits: record.event_kinds.join(", "),
      }),
      links("Uses", this.#edges.filter(({ from }) => from === id).map(({ to }) => to)),
      links("Used by", this.#edges.filter(({ to }) => to === id).map(({ from }) => from)),
      Object.keys(metadata).length > 0 && section("Metadata", code(metadata)),
    ];
  }
}
