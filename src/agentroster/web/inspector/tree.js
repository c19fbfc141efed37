// A run's tree as rows with a timeline, for mouse and keyboard.

import { html, span } from "./dom.js";
import { count, duration, money, nameOf, plain, total } from "./format.js";
import { outline } from "./outline.js";
import { Rows } from "./rows.js";
import { label, mark } from "./widgets.js";

const INDENT = 16;
const DEEPEST_INDENT = 12;
const TWISTY = 28;

const indentOf = (depth) => Math.min(depth, DEEPEST_INDENT) * INDENT;

export class TreeRows {
  #tree = null;
  #isWhole = false;
  #closed = new Set();

  /** `onPick` is told whether the row was opened, as by a click, or only moved to. */
  constructor(box, { onPick }) {
    this.onPick = onPick;
    this.rows = new Rows(box, {
      height: 28,
      draw: (row) => this.#row(row),
      onKey: (key, row) => this.#press(key, row),
      onSelect: (row, click) => {
        const offset = click ? click.offsetX - indentOf(row.depth) : -1;
        const isOnTwisty = row.expanded !== null && offset >= 0 && offset < TWISTY;
        if (isOnTwisty) this.#toggle(row);
        onPick(row.key, { opens: Boolean(click) && !isOnTwisty });
      },
    });
  }

  show(tree, { isWhole }) {
    [this.#tree, this.#isWhole] = [tree, isWhole];
    this.#list();
  }

  redraw() {
    this.rows.show();
  }

  openAll() {
    this.#closed.clear();
  }

  /** Gives the entry of the row with this key, or else of the first. */
  select(key) {
    const row = this.rows.items.find((each) => each.key === key) ?? this.rows.items[0];
    this.rows.select(row?.key);
    return row?.entry;
  }

  /** Goes to where a failure began, and not to the nodes that it passed through. */
  pickNextFailure() {
    const failed = (node) => node.status === "failed";
    const causes = [...this.#tree.nodes.values()].filter((node) => failed(node) && !node.children.some(failed));
    const next = causes[(causes.findIndex((node) => node.key === this.rows.selected) + 1) % causes.length];
    for (let node = next.parent; node; node = node.parent) this.#closed.delete(node.key);
    this.#list();
    this.onPick(next.key, { opens: true });
  }

  #list() {
    this.rows.show(outline(this.#tree.roots, this.#closed));
  }

  #row({ entry, depth, expanded, position, of }) {
    const words = entry.notes ? note(entry) : [mark(entry.status), label(entry.name)];
    if (entry.status === "failed") words.push(span("error", plain(entry.ended.payload.error)));
    const head = span("head", html("span", { class: "twisty", "aria-hidden": true }), words);
    head.style.paddingLeft = `${indentOf(depth)}px`;
    const cost = entry.usage && money(entry.usage.cost, entry.usage.complete);
    return {
      cells: [
        head,
        !entry.notes && [span("track", this.#bar(entry)), span("time", duration(entry.ms)), span("cost", cost)],
      ],
      attributes: { "aria-level": depth + 1, "aria-expanded": expanded, "aria-posinset": position, "aria-setsize": of },
    };
  }

  #bar(node) {
    const { roots, start, end: last } = this.#tree;
    const end = roots[0].status === "running" && this.#isWhole ? Math.max(last, Date.now()) : last;
    const share = (ms) => `${(100 * ms) / (end - start || 1)}%`;
    const bar = html("span", { class: "bar", "data-kind": node.name.split(":")[0], "data-status": node.status });
    bar.style.left = share(node.first.at - start);
    bar.style.width = share((node.ended?.at ?? end) - node.first.at);
    return bar;
  }

  #toggle(row) {
    if (row.expanded === null) return;
    if (!this.#closed.delete(row.key)) this.#closed.add(row.key);
    this.#list();
  }

  #press(key, row) {
    const { rows } = this;
    if (key === "Enter") this.onPick(row.key, { opens: true });
    else if (key === " " || key === (row.expanded ? "ArrowLeft" : "ArrowRight")) this.#toggle(row);
    else if (key === "ArrowRight") rows.pick(rows.index + 1);
    else if (key === "ArrowLeft") rows.pick(rows.items.findIndex((other) => other.key === row.entry.parent?.key));
    else return false;
    return true;
  }
}

function note({ first, notes }) {
  const times = notes.length > 1 && ` ×${count(notes.length)}`;
  return [span("mark", "·"), html("span", { class: "name note", "data-level": first.level }, inWords(first), times)];
}

/** What an event between the spans says. */
export function inWords({ kind, component, payload }) {
  const name = nameOf(component ?? "a model");
  const source = plain(payload.source).replaceAll("_", " ");
  switch (kind) {
    case "model.resolved":
      return `chose ${name}${source && `: ${source}`}`;
    case "model.resolution_candidate_rejected":
      return `passed over ${name}: ${plain(payload.detail) || source}`;
    case "registry.component_refused":
      return `denied ${component}: ${plain(payload.why)}`;
    case "usage.charged":
      return `charged ${total(payload.cost, !payload.estimated)}`;
    case "approval.needed":
      return "needs approval";
    case "approval.used":
      return `approved by ${plain(payload.approved_by)}`;
    default:
      return `${kind} ${component ?? ""}`;
  }
}
