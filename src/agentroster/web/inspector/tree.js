// The open run: its totals, and its tree with a timeline, kept up to date.

import { showDetails } from "./details.js";
import { fill, html, span } from "./dom.js";
import { count, duration, money, nameOf, plain } from "./format.js";
import { outline } from "./outline.js";
import { Rows } from "./rows.js";
import { throttled } from "./throttle.js";
import { Trace } from "./trace.js";
import { empty, label, mark, problem } from "./widgets.js";

const PAGE = 1000;
const INDENT = 16;
const DEEPEST_INDENT = 12;
const VERBS = { "model.resolved": "chose", "model.resolution_candidate_rejected": "passed over" };

export class TreePane {
  #trace = null;
  #tree = null;
  #closed = new Set();
  #loading = false;
  #error = null;
  #detailed = null;
  #redraw = throttled(() => this.#draw(), 150);

  constructor(find, api, { onTouch }) {
    Object.assign(this, { find, api });
    this.rows = new Rows(find("tree"), {
      height: 28,
      draw: (row) => this.#row(row),
      onKey: (key, row) => this.#press(key, row),
      onSelect: (row, click) => {
        onTouch();
        const offset = click ? click.offsetX - Math.min(row.depth, DEEPEST_INDENT) * INDENT : -1;
        if (offset >= 0 && offset < 28) this.#toggle(row);
        this.#detail();
      },
    });
    find("next-failure").addEventListener("click", () => this.#nextFailure());
    const clock = setInterval(() => this.#tree?.roots.some((root) => root.status === "running") && this.rows.show(), 500);
    api.signal.addEventListener("abort", () => clearInterval(clock));
    this.#draw();
  }

  open(runId) {
    if (runId === this.#trace?.runId) return;
    this.#trace = new Trace(runId);
    this.#closed.clear();
    this.rows.selected = null;
    this.reload();
  }

  hear(event) {
    if (!this.#trace || this.#trace.full || event.run?.root_run_id !== this.#trace.runId) return;
    this.#trace.add(event);
    this.#redraw();
  }

  async reload() {
    const trace = this.#trace;
    if (!trace) return;
    [this.#loading, this.#error] = [true, null];
    this.#draw();
    let failure = null;
    try {
      for await (const events of this.api.pages(`runs/${encodeURIComponent(trace.runId)}/events`, PAGE)) {
        for (const event of events) trace.add(event);
        if (trace !== this.#trace || trace.full) break;
        this.#redraw();
      }
    } catch (error) {
      failure = error;
    }
    if (trace !== this.#trace) return;
    [this.#loading, this.#error] = [false, failure];
    this.#draw();
  }

  #draw() {
    this.#tree = this.#trace?.tree();
    const rows = outline(this.#tree?.roots ?? [], this.#closed);
    this.rows.selected ??= rows[0]?.key;
    this.rows.show(rows);
    this.find("next-failure").hidden = ![...(this.#tree?.nodes.values() ?? [])].some((node) => node.status === "failed");
    fill(this.find("totals"), rows.length > 0 && this.#totals());
    fill(this.find("tree-state"), this.#state(rows));
    this.#detail();
  }

  #state(rows) {
    if (!this.#trace) return empty("Pick a run to see its tree.");
    // A run that has only just begun may reach the stream before it reaches the history.
    if (this.#error && !(this.#error.status === 404 && rows.length)) return problem(this.#error.message, () => this.reload());
    if (this.#trace.full) {
      const text = `This run is too large to show whole. The tree and totals cover ${count(this.#trace.events.size)} events.`;
      return html("p", { class: "notice" }, text);
    }
    return !rows.length && empty(this.#loading ? "Loading…" : "The server no longer holds this run's events.");
  }

  #totals() {
    const { roots } = this.#tree;
    const sum = (field) => roots.reduce((total, root) => total + root.usage[field], 0);
    const totals = {
      Status: [mark(roots[0].status), roots[0].status],
      Time: duration(roots[0].ms) || "–",
      Cost: money(sum("cost"), roots.every((root) => root.usage.complete)) || "–",
      "Tokens in / out": `${count(sum("input"))} / ${count(sum("output"))}`,
      Events: count(this.#trace.events.size) + (this.#loading ? "…" : ""),
    };
    return Object.entries(totals).map(([name, value]) => html("div", {}, span("hint", name), html("b", {}, value)));
  }

  #row({ entry, depth, expanded, position, of }) {
    const words = entry.notes ? note(entry) : [mark(entry.status), label(entry.name)];
    if (entry.status === "failed") words.push(span("error", plain(entry.ended.payload.error)));
    const head = span("head", html("span", { class: "twisty", "aria-hidden": true }), words);
    head.style.paddingLeft = `${Math.min(depth, DEEPEST_INDENT) * INDENT}px`;
    const cost = entry.usage && money(entry.usage.cost, entry.usage.complete);
    return {
      cells: [head, !entry.notes && [span("track", this.#bar(entry)), span("time", duration(entry.ms)), span("cost", cost)]],
      attributes: { "aria-level": depth + 1, "aria-expanded": expanded, "aria-posinset": position, "aria-setsize": of },
    };
  }

  #bar(node) {
    const { roots, start, end: last } = this.#tree;
    const end = roots[0].status === "running" && !this.#trace.full && !this.#loading ? Math.max(last, Date.now()) : last;
    const share = (ms) => `${(100 * ms) / (end - start || 1)}%`;
    const bar = html("span", { class: "bar", "data-kind": node.name.split(":")[0], "data-status": node.status });
    bar.style.left = share(node.first.at - start);
    bar.style.width = share((node.ended?.at ?? end) - node.first.at);
    return bar;
  }

  /** Redraws the details only when they change, so that text stays selected and sections stay open. */
  #detail() {
    const entry = this.rows.items[this.rows.index]?.entry;
    const state = JSON.stringify([entry?.key, entry?.status, entry?.usage, (entry?.notes ?? entry?.events)?.length]);
    if (state !== this.#detailed) showDetails(this.find("details"), entry);
    this.#detailed = state;
  }

  #toggle(row) {
    if (row.expanded === null) return;
    if (!this.#closed.delete(row.key)) this.#closed.add(row.key);
    this.#draw();
  }

  #pick(key) {
    this.rows.pick(this.rows.items.findIndex((row) => row.key === key));
  }

  #press(key, row) {
    if (key === "Enter" || key === " " || key === (row.expanded ? "ArrowLeft" : "ArrowRight")) this.#toggle(row);
    else if (key === "ArrowRight") this.rows.pick(this.rows.index + 1);
    else if (key === "ArrowLeft") this.#pick(row.entry.parent?.key);
    else return false;
    return true;
  }

  /** Goes to where a failure began, and not to the nodes that it passed through. */
  #nextFailure() {
    const failed = (node) => node.status === "failed";
    const causes = [...this.#tree.nodes.values()].filter((node) => failed(node) && !node.children.some(failed));
    const next = causes[(causes.findIndex((node) => node.key === this.rows.selected) + 1) % causes.length];
    for (let node = next.parent; node; node = node.parent) this.#closed.delete(node.key);
    this.#draw();
    this.#pick(next.key);
  }
}

function note({ first: { kind, component, level, payload }, notes }) {
  const why = payload.detail ?? payload.source;
  const text = VERBS[kind]
    ? `${VERBS[kind]} ${nameOf(component ?? "a model")}${why ? `: ${plain(why).replace(/^(\w+)_(\w+)$/, "$1 $2")}` : ""}`
    : `${kind} ${component ?? ""}`;
  const times = notes.length > 1 && ` ×${count(notes.length)}`;
  return [span("mark", "·"), html("span", { class: "name note", "data-level": level }, text, times)];
}
