// The list of runs: one page at a time, fetched again when the stream says that it changed.

import { fill, span } from "./dom.js";
import { clock, duration, money } from "./format.js";
import { Rows } from "./rows.js";
import { throttled } from "./throttle.js";
import { empty, label, mark, problem } from "./widgets.js";

const PAGE = 50;

export class RunList {
  #cursors = [];
  #next = null;
  refresh = throttled(() => this.#load(), 750);

  constructor(find, api, { onOpen }) {
    Object.assign(this, { find, api, onOpen });
    this.rows = new Rows(find("runs"), { height: 48, draw, onSelect: (run) => this.open(run.key) });
    this.rows.show();
    fill(find("runs-state"), empty("Loading…"));
    find("older").addEventListener("click", () => this.#next != null && this.#turn([...this.#cursors, this.#next]));
    find("newer").addEventListener("click", () => this.#turn(this.#cursors.slice(0, -1)));
    find("follow").addEventListener("change", () => find("follow").checked && this.#turn([]));
  }

  hear({ run, kind, payload }) {
    if (run && (/^(run|agent|graph)\.(started|completed|failed)$/.test(kind) || payload.usage)) this.refresh();
  }

  /** Opens a run, and stays on it when newer ones begin. */
  open(runId) {
    this.stay();
    this.#select(runId);
  }

  stay() {
    this.find("follow").checked = false;
  }

  #select(runId) {
    this.rows.selected = runId;
    this.rows.show();
    this.onOpen(runId);
  }

  #turn(cursors) {
    [this.#cursors, this.#next] = [cursors, null];
    if (cursors.length) this.stay();
    this.rows.box.scrollTop = 0;
    this.refresh();
  }

  async #load() {
    const { find } = this;
    const cursors = this.#cursors;
    let page;
    try {
      page = await this.api.get("runs", { before: cursors.at(-1), limit: PAGE });
    } catch (error) {
      fill(find("runs-state"), problem(error.message, this.refresh));
      return;
    }
    if (cursors !== this.#cursors) return;
    this.#next = page.next;
    this.rows.show(page.items.map((run) => ({ ...run, key: run.run_id })));
    const none = cursors.length ? "No older runs." : "No runs yet. They appear here as they start.";
    fill(find("runs-state"), !page.items.length && empty(none));
    find("newer").disabled = !cursors.length;
    find("older").disabled = page.next == null;
    find("pages").hidden = !cursors.length && page.next == null;
    if (find("follow").checked && page.items.length) this.#select(page.items[0].run_id);
  }
}

function draw(run) {
  const about = [run.started && clock(run.started), run.tenant, run.user, run.thread_id].filter(Boolean).join(" · ");
  const cells = [
    mark(run.status),
    label(run.name ?? "run"),
    span("time", duration(run.seconds == null ? null : run.seconds * 1000)),
    span("about", about),
    span("cost", money(run.cost, run.cost_complete)),
  ];
  return { cells, attributes: { title: about } };
}
