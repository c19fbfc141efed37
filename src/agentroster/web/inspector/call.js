// One call of an agent or a graph, from its request to its end.

import { ApiError, messagesOf } from "./api.js";
import { kindOf, nameOf } from "./format.js";

/** Its `status` is `running`, and then `completed`, `paused`, `refused`, `failed`, `cancelled` or `cut off`. */
export class Call {
  status = "running";
  text = "";
  runId = null;
  output = null;
  pause = null;
  problem = null;
  #callerLeft;
  #ending = new AbortController();

  /** `body` is JSON text. It goes on as `scope`'s tenant and user, whichever the page shows by then. */
  constructor(api, { id, scope, body, onChange }) {
    Object.assign(this, { id, scope, body, onChange, streams: api.access.can_stream });
    this.#callerLeft = api.signal;
    this.#run(api.within(this.#ending.signal, scope));
  }

  /** The server cancels a streamed run when its client hangs up. */
  cancel() {
    this.#change({ status: "cancelled" });
    this.#ending.abort();
  }

  async #run(api) {
    const path = `${kindOf(this.id)}s/${encodeURIComponent(nameOf(this.id))}/${this.streams ? "stream" : "invoke"}`;
    try {
      const response = await api.post(path, this.body);
      if (!this.streams) return this.#finish(await response.json());
      for await (const { event, data } of messagesOf(response)) {
        if (event === "start") this.#change({ runId: data.run_id });
        else if (event === "text") this.#change({ text: this.text + data.text });
        else if (event === "result") this.#finish(data);
        else if (event === "error") this.#fail(new ApiError(500, data));
      }
    } catch (error) {
      if (error.status) this.#fail(error);
    }
    this.#change({ status: "cut off" });
  }

  #finish({ run_id: runId, output, pause = null }) {
    this.#change({ status: pause ? "paused" : "completed", runId, output, pause });
  }

  #fail({ status, message, body }) {
    const { run_id: runId = null, pause = null, retry_after: wait } = body ?? {};
    if (pause) this.#change({ status: "paused", runId, pause });
    else if (status === 410) this.#change({ status: "refused" });
    else
      this.#change({
        status: "failed",
        runId,
        problem: wait ? `${message}. Try again in ${waitInWords(wait)}.` : message,
      });
  }

  #change(changes) {
    if (this.status !== "running" || this.#callerLeft.aborted) return;
    Object.assign(this, changes);
    this.onChange();
  }
}

function waitInWords(seconds) {
  const [unit, length] = Object.entries({ day: 86_400, hour: 3600, minute: 60 }).find(
    ([, length]) => seconds >= 2 * length,
  ) ?? ["second", 1];
  return Math.ceil(seconds / length).toLocaleString("en", { style: "unit", unit, unitDisplay: "long" });
}
