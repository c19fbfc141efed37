// The list of runs and its search: one page at a time, fetched again when the stream says that it changed.

import { Answer } from "./answer.js";
import { every, fill, span } from "./dom.js";
import { clock, duration, fromLocalTime, money, shortId, toLocalTime } from "./format.js";
import { currentView } from "./header.js";
import { Rows } from "./rows.js";
import { bind, go, state } from "./state.js";
import { empty, label, mark, problem } from "./widgets.js";

const PAGE = 50;
const RECHECK_MS = 5000;
const NARROWING = ["status", "agent", "thread", "since", "until"];

export class RunList {
  constructor(find, api, { onLoad, mayFollow }) {
    Object.assign(this, { find, mayFollow });
    this.page = new Answer(api, {
      load: loadPage,
      onChange: () => {
        this.#draw();
        onLoad();
      },
    });
    this.rows = new Rows(find("runs"), {
      height: 62,
      draw,
      onSelect: (run, click) => go({ run: run.key, span: "", pane: click ? "run" : "" }, { replace: !click }),
      onKey: (key) => key === "Enter" && (go({ pane: "run" }), true),
    });
    const also = { before: "" };
    for (const name of ["search", "agent", "thread"]) bind(find(`by-${name}`), name, api.signal, { also, typed: true });
    for (const name of ["since", "until"])
      bind(find(`by-${name}`), name, api.signal, { also, toField: fromLocalTime, toControl: toLocalTime });
    bind(find("by-status"), "status", api.signal, { also });
    find("narrowing").open = NARROWING.some((name) => state[name]);
    find("search").addEventListener("submit", (event) => event.preventDefault());
    find("older").addEventListener("click", () => go({ before: this.page.value.next, run: this.shown }));
    find("newest").addEventListener("click", () => go({ before: "" }));
    find("follow").addEventListener("change", ({ target }) =>
      go(target.checked ? { run: "", span: "", before: "" } : { run: this.shown }),
    );
    // No event tells that a run's process has died, or that it was only frozen.
    every(
      RECHECK_MS,
      api.signal,
      () => this.rows.items.some((run) => run.status === "running" || run.abandoned) && this.refresh(),
    );
  }

  /** The run that the address names, or else the newest. */
  get shown() {
    const newest = this.mayFollow() && this.page.value?.items[0];
    return state.run || (newest ? newest.run_id : "");
  }

  render() {
    const { search, status, agent, thread, since, until, before } = state;
    const question = { search, status, agent, thread_id: thread, since, until, before };
    if (this.page.ask(currentView() === "runs" ? question : null)) this.rows.box.scrollTop = 0;
    this.#draw();
  }

  refresh() {
    this.page.refresh();
  }

  hear({ run, kind, payload }) {
    if (run && (/^(run|agent|graph)\.(started|completed|failed)$/.test(kind) || payload.usage || payload.cost)) this.refresh();
  }

  #draw() {
    const { find } = this;
    const page = this.page.value;
    const narrowed = NARROWING.filter((name) => state[name]).length;
    this.rows.selected = this.shown;
    this.rows.show(page?.items.map((run) => ({ ...run, key: run.run_id })) ?? []);
    fill(find("runs-state"), this.#words(narrowed || state.search));
    fill(find("narrowed"), narrowed > 0 && ` (${narrowed})`);
    find("follow").checked = !state.run;
    find("newest").disabled = !state.before;
    find("older").disabled = page?.next == null;
    find("pages").hidden = !state.before && page?.next == null;
  }

  #words(isSearch) {
    const { value: page, error } = this.page;
    if (error) return problem(error.message, this.page.refresh);
    if (!page) return empty("Loading…");
    if (page.items.length) return null;
    if (isSearch) return empty("No run matches. Text is found only where the server keeps content.");
    return empty(state.before ? "No older runs." : "No runs yet. They appear here as they start.");
  }
}

/** The server searches a bounded stretch of the log for each request, so a page may take several. */
async function loadPage(api, question) {
  const items = [];
  let next = question.before;
  do {
    const page = await api.get("runs", { ...question, before: next, limit: PAGE - items.length });
    items.push(...page.items);
    next = page.next;
  } while (next != null && items.length < PAGE);
  return { items, next };
}

function draw(run) {
  const about = [clock(run.started), run.tenant, run.user, run.thread_id].filter(Boolean).join(" · ");
  const cells = [
    mark(run.paused ? "paused" : run.status),
    span("headline", label(run.name), span("id", shortId(run.run_id))),
    span("time", run.seconds == null ? run.status : duration(run.seconds * 1000)),
    span("question", run.question ?? Object.keys(run.versions).join(", ")),
    span("about", about),
    span("cost", money(run.cost, run.cost_complete)),
  ];
  return { cells, attributes: { title: about } };
}
