// The box to try an agent or a graph.

import { fill, html } from "./dom.js";
import { kindOf, nameOf, unversioned } from "./format.js";
import { code, problem } from "./widgets.js";

export class TryBox {
  #awaited = null;
  #busy = false;

  constructor(find, api, { allowed, onRun }) {
    Object.assign(this, { find, api, allowed, onRun });
    find("try").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#busy) this.#run();
    });
    find("input").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) find("try").requestSubmit();
    });
  }

  offer(components) {
    const { find } = this;
    const ids = components.map(({ id }) => id).filter((id) => ["agent", "graph"].includes(kindOf(id)));
    const picked = find("target").value;
    fill(find("target"), ids.map((id) => new Option(id, id, false, id === picked)));
    const hint = this.allowed ? !ids.length && "There is no agent or graph here to try." : "Your access does not allow invoking.";
    fill(find("try-hint"), hint).hidden = !hint;
    find("try").querySelector("fieldset").hidden = Boolean(hint);
  }

  /** The answer names the run only at its end. Until then, take the first one that starts the same component. */
  hear({ kind, component, run }) {
    if (!run || !kind.endsWith(".started") || !component || unversioned(component) !== this.#awaited) return;
    this.#awaited = null;
    this.onRun(run.root_run_id);
  }

  #body() {
    const text = this.find("input").value;
    const isJson = this.find("as-json").checked;
    if (isJson) JSON.parse(text);
    const thread = this.find("thread").value.trim();
    return `{"input": ${isJson ? text : JSON.stringify(text)}${thread && `, "thread_id": ${JSON.stringify(thread)}`}}`;
  }

  async #run() {
    const result = this.find("result");
    const id = this.find("target").value;
    if (!id) return;
    let runId;
    try {
      const body = this.#body();
      [this.#busy, this.#awaited] = [true, unversioned(id)];
      fill(result, html("p", { class: "hint" }, "Running…"));
      const answer = await this.api.post(`${kindOf(id)}s/${encodeURIComponent(nameOf(id))}/invoke`, body);
      runId = answer.run_id;
      fill(result, code(answer.output));
    } catch (error) {
      runId = error.runId;
      fill(result, problem(this.#busy ? error.message : `The input is not JSON. ${error.message}`));
    }
    [this.#busy, this.#awaited] = [false, null];
    if (runId) this.onRun(runId);
  }
}
