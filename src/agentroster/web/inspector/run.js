// The open run: its question and answer, its totals, and its events, kept up to date.

import { Answer } from "./answer.js";
import { DetailsPane } from "./details.js";
import { every, fill, html, span } from "./dom.js";
import { count, duration, money } from "./format.js";
import { currentView } from "./header.js";
import { go, link, state } from "./state.js";
import { throttled } from "./throttle.js";
import { Trace } from "./trace.js";
import { TreeRows } from "./tree.js";
import { empty, facts, label, mark, notice, problem, prose } from "./widgets.js";

const PAGE = 1000;
const RECHECK_MS = 5000;

const pathOf = (runId) => `runs/${encodeURIComponent(runId)}`;

export class RunPane {
  #trace = new Trace("");
  #tree = this.#trace.tree();
  #summarised = null;
  #redraw = throttled(() => this.#draw(), 150);

  constructor(find, api, { shown }) {
    Object.assign(this, { find, shown });
    this.summary = new Answer(api, {
      load: (api, runId) => api.get(pathOf(runId)),
      onChange: () => this.#draw(),
      pauseMs: 300,
    });
    this.events = new Answer(api, { load: (api, runId) => this.#load(api, runId), onChange: () => this.#draw() });
    this.details = new DetailsPane(find, api);
    this.rows = new TreeRows(find("tree"), {
      onPick: (key, { opens }) =>
        go({ run: this.#trace.runId, span: key, pane: opens ? "details" : state.pane }, { replace: !opens }),
    });
    find("next-failure").addEventListener("click", () => this.rows.pickNextFailure());
    const isRunning = () => [...this.#tree.nodes.values()].some((node) => node.status === "running");
    every(500, api.signal, () => isRunning() && this.rows.redraw());
    // No event tells that its process has died, or that it was only frozen.
    every(RECHECK_MS, api.signal, () => (isRunning() || this.summary.value?.abandoned) && this.summary.refresh());
  }

  render() {
    const runId = (currentView() === "runs" && this.shown()) || null;
    this.summary.ask(runId);
    if (this.events.ask(runId)) {
      this.#trace = new Trace(runId ?? "");
      this.rows.openAll();
      this.#draw();
    } else {
      this.#select();
    }
  }

  refresh() {
    this.summary.refresh();
    this.events.refresh();
  }

  hear(event) {
    if (event.run?.root_run_id !== this.#trace.runId) return;
    if (/^(run|agent|graph)\.(started|completed|failed)$/.test(event.kind)) this.summary.refresh();
    if (this.#trace.full) return;
    this.#trace.add(event);
    this.#redraw();
  }

  /** The events go into the trace a page at a time, beside those that the stream brings. */
  async #load(api, runId) {
    for await (const { items: events } of api.pages(`${pathOf(runId)}/events`, { limit: PAGE })) {
      if (api.signal.aborted || this.#trace.full) break;
      for (const event of events) this.#trace.add(event);
      this.#redraw();
    }
    return true;
  }

  #draw() {
    const { find } = this;
    this.#tree = this.#trace.tree({ abandoned: this.#isGone() || Boolean(this.summary.value?.abandoned) });
    const { roots, nodes } = this.#tree;
    this.rows.show(this.#tree, { isWhole: Boolean(this.events.value) && !this.#trace.full });
    find("next-failure").hidden = ![...nodes.values()].some((node) => node.status === "failed");
    fill(find("run-id"), this.#trace.runId);
    fill(find("totals"), roots.length > 0 && this.#totals());
    fill(find("tree-state"), this.#words());
    this.#summarise();
    this.#select();
  }

  /** Whether the server has lost a run that it had, as one does that restarts with its log in memory. */
  #isGone() {
    return this.events.error?.status === 404 && this.events.value !== null;
  }

  #select() {
    this.find("to-runs").href = link({ pane: "" });
    this.find("close-details").href = link({ pane: "run" });
    this.details.show(this.#trace.runId, this.rows.select(state.span));
  }

  #words() {
    const { error, value: isLoaded } = this.events;
    const hasRows = this.#tree.roots.length > 0;
    if (!this.#trace.runId) return empty("Pick a run to see its tree.");
    if (error && error.status !== 404) return problem(error.message, () => this.refresh());
    // A run that has only just begun may reach the stream before it reaches the history.
    if (error && !hasRows)
      return empty(
        "The server does not hold this run for this tenant and user. A log in memory ends with its server, and old runs leave any log.",
      );
    if (this.#isGone()) return notice("The server no longer holds this run. This is what the page had of it.");
    if (this.#trace.full)
      return notice(
        `This run is too large to show whole. The tree and totals cover ${count(this.#trace.events.size)} events.`,
      );
    if (this.summary.value?.abandoned) return notice("The process that had this run died before it ended.");
    return !hasRows && !isLoaded && empty("Loading…");
  }

  /** Only when it changes, so that selected text stays selected. */
  #summarise() {
    const { question, answer, versions = {} } = this.summary.value ?? {};
    const shown = JSON.stringify([question, answer, versions]);
    if (shown === this.#summarised) return;
    this.#summarised = shown;
    const chosen = Object.entries(versions).map(([id, reason]) =>
      html("span", { class: "chosen" }, label(id), ` (${reason})`),
    );
    const parts = {
      Question: question && prose(question),
      Answer: answer && prose(answer),
      Versions: chosen.length ? chosen : null,
    };
    fill(this.find("exchange"), Object.values(parts).some(Boolean) && facts(parts));
  }

  #totals() {
    const { roots } = this.#tree;
    const sum = (field) => roots.reduce((total, root) => total + root.usage[field], 0);
    const isLoading = !this.events.value && !this.events.error;
    const status = this.summary.value?.paused ? "paused" : roots[0].status;
    const totals = {
      Status: [mark(status), status],
      Time: duration(roots[0].ms) || "–",
      Cost:
        money(
          sum("cost"),
          roots.every((root) => root.usage.complete),
        ) || "–",
      "Tokens in / out": `${count(sum("input"))} / ${count(sum("output"))}`,
      Events: count(this.#trace.events.size) + (isLoading ? "…" : ""),
    };
    return Object.entries(totals).map(([name, value]) => html("div", {}, span("hint", name), html("b", {}, value)));
  }
}
