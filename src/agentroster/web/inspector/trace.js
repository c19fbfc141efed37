// One root run's events, bounded, and the tree that they form. It follows the rules of `RunTree` in events/tree.py.

const MAX_EVENTS = 50_000;
const MAX_CHARACTERS = 64_000_000;
const SPANS = ["run.", "agent.", "graph.", "graph.node_", "tool.", "model."];

const prefix = (kind) => kind.replace(/(started|completed|failed)$/, "");
const opens = (event) => event.id === event.run.span_id;

/** Date.parse drops the microseconds, which fast spans need. */
const milliseconds = (time) => Date.parse(time.replace(/\.\d+/, "")) + 1000 * Number(/\.\d+/.exec(time)?.[0] ?? 0);

/** A run or a span. Either of its two events may be missing. */
class Node {
  ended = null;
  parent = null;
  events = [];
  children = [];
  usage = { cost: 0, complete: true, input: 0, output: 0 };

  constructor(key, first, started, abandoned) {
    Object.assign(this, { key, first, started, abandoned });
  }

  get name() {
    const event = this.started ?? this.ended;
    if (!event) return this.key === this.first.run.run_id ? "run" : "span";
    const node = event.payload.node;
    if (event.kind.startsWith("graph.node_") && typeof node === "string") return `node:${node}`;
    const kind = prefix(event.kind).slice(0, -1);
    if (!event.component) return kind;
    return event.component.startsWith(`${kind}:`) ? event.component : `${kind} ${event.component}`;
  }

  get status() {
    if (!this.ended && !this.started) return "unknown";
    if (!this.ended) return this.abandoned ? "lost" : "running";
    if (this.ended.kind.endsWith("completed")) return this.ended.payload.interrupted === true ? "paused" : "completed";
    return this.ended.payload.cancelled ? "cancelled" : "failed";
  }

  get ms() {
    return this.started && this.ended ? this.ended.at - this.started.at : null;
  }

  take(event) {
    if (this.#endsWith(event)) this.ended = event;
    else this.events.push(event);
  }

  /** Adds an event's usage and cost to this node and those above it, by the rules of `Usage` in events/views.py. */
  charge({ kind, payload: { usage, cost, estimated } }) {
    const priced = cost != null && typeof cost !== "object" && Number.isFinite(Number(cost));
    if (!priced && usage?.constructor !== Object && !/^model\.(completed|failed)$/.test(kind)) return;
    for (let node = this; node; node = node.parent) {
      if (priced) node.usage.cost += Number(cost);
      if (!priced || estimated) node.usage.complete = false;
      if (Number.isInteger(usage?.input_tokens)) node.usage.input += usage.input_tokens;
      if (Number.isInteger(usage?.output_tokens)) node.usage.output += usage.output_tokens;
    }
  }

  isWithin(other) {
    for (let node = this; node; node = node.parent) if (node === other) return true;
    return false;
  }

  #endsWith(event) {
    if (this.ended || !/(completed|failed)$/.test(event.kind)) return false;
    if (!this.started) return SPANS.includes(prefix(event.kind));
    return prefix(event.kind) === prefix(this.started.kind) && event.component === this.started.component;
  }
}

export class Trace {
  events = new Map();
  full = false;
  #characters = 0;

  constructor(runId) {
    this.runId = runId;
  }

  /** Takes events in any order, and each any number of times. */
  add(event) {
    if (this.full || !event.run || this.events.has(event.id)) return;
    this.#characters += JSON.stringify(event).length;
    this.full = this.events.size >= MAX_EVENTS || this.#characters > MAX_CHARACTERS;
    if (!this.full) this.events.set(event.id, { ...event, at: milliseconds(event.time) });
  }

  /** With `abandoned`, no process is left to end what is still open. */
  tree({ abandoned = false } = {}) {
    const events = [...this.events.values()].sort((a, b) => a.at - b.at);
    const nodes = new Map(events.filter(opens).map((event) => [event.id, new Node(event.id, event, event, abandoned)]));
    for (const event of events) {
      // Where an opening event is missing, the run's ids still give the place.
      for (const id of event.id === event.run.run_id ? [] : [event.run.run_id, event.parent]) {
        if (id && !nodes.has(id)) nodes.set(id, new Node(id, event, null));
      }
    }
    const roots = [];
    for (const node of nodes.values()) {
      const { run_id, parent_run_id } = node.first.run;
      const above = [node.started?.parent, run_id, parent_run_id].map((id) => nodes.get(id));
      node.parent = above.find((other) => other && !other.isWithin(node)) ?? null;
      (node.parent?.children ?? roots).push(node);
    }
    for (const event of events) {
      const node = nodes.get(opens(event) ? event.id : event.parent);
      if (!opens(event)) node?.take(event);
      node?.charge(event);
    }
    return { roots, nodes, start: events[0]?.at, end: events.at(-1)?.at };
  }
}
