// What is known of the picked component: how each tenant stands with it, and how one of them sees it.

import { Answer } from "./answer.js";
import { fill, html } from "./dom.js";
import { kindOf, nameOf, plain, sentence } from "./format.js";
import { go, state } from "./state.js";
import { code, empty, facts, label, pending, section, standing } from "./widgets.js";

const MAX_LINKS = 100;

const isDeclared = (cell) => ["own", "inherited", "missing"].includes(cell.standing);

export class ComponentPane {
  #shown = null;
  #drawn = null;

  constructor(find, api) {
    this.find = find;
    this.record = new Answer(api, {
      load: (api, { id, tenant }) =>
        api.get(`registry/components/${kindOf(id)}/${encodeURIComponent(nameOf(id))}`, { tenant }),
      onChange: () => this.#draw(),
    });
  }

  show(table, dependents) {
    const row = table?.rows.find(({ id }) => id === state.component);
    const having = row ? table.tenants.filter((_, place) => isDeclared(row.cells[place])) : [];
    const tenant = having.includes(state.of) ? state.of : having[0];
    this.#shown = { table, row, tenant, dependents };
    this.record.ask(having.length ? { id: row.id, tenant } : null);
    this.#draw();
  }

  refresh() {
    this.record.refresh();
  }

  #draw() {
    const { table, row, tenant } = this.#shown;
    const drawn = [
      table?.text,
      state.component,
      tenant,
      JSON.stringify(this.record.value),
      this.record.error?.message,
    ].join("\n");
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    const pane = this.find("component");
    if (pane.contains(document.activeElement)) pane.focus(); // the link that has the focus is about to go
    if (row) fill(pane, this.#describe());
    else
      fill(
        pane,
        empty(
          table && state.component
            ? `There is no ${state.component} here.`
            : "Pick a component to see where it comes from, and what depends on it.",
        ),
      );
  }

  #describe() {
    const { table, row, tenant, dependents } = this.#shown;
    const byTenant = (cell, place) => [
      html("dt", {}, table.tenants[place] || "App"),
      html("dd", {}, standing(cell), cell.why && html("p", {}, sentence(cell.why))),
    ];
    return [
      html("h2", {}, label(row.id)),
      row.description && html("p", {}, plain(row.description)),
      html("dl", { class: "by-tenant" }, row.cells.map(byTenant)),
      tenant !== undefined &&
        section(
          tenant ? `As ${tenant} sees it` : "As the app sees it",
          pending(this.record) || recordFacts(this.record.value),
        ),
      links(
        "Uses",
        table.edges.filter(({ from }) => from === row.id).map(({ to }) => to),
      ),
      links("Depends on it", [...dependents]),
      this.record.value && metadataOf(this.record.value),
    ];
  }
}

function recordFacts(record) {
  return facts({
    Id: record.id,
    Layer: record.layer,
    Shadows: record.shadows.join(", "),
    Lifetime: record.lifetime,
    Expires: typeof record.ttl === "number" ? `after ${record.ttl} s` : record.ttl && "when its ttl function says",
    Required: record.required ? "yes" : null,
    "Shared by": record.shared_by,
    Why: record.why,
    Emits: record.event_kinds.join(", "),
  });
}

function metadataOf({ metadata: { description, display_name, ...rest } }) {
  return Object.keys(rest).length > 0 && section("Metadata", code(rest));
}

function links(title, ids) {
  const button = (id) => html("button", { type: "button", click: () => go({ component: id }) }, label(id));
  return (
    ids.length > 0 &&
    section(
      title,
      html(
        "p",
        { class: "links", role: "group", "aria-label": title },
        ids.slice(0, MAX_LINKS).map(button),
        ids.length > MAX_LINKS && "…",
      ),
    )
  );
}
