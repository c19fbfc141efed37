// What the server said to a view's present question.

import { throttled } from "./throttle.js";

/** A new question, tenant or user ends the requests for the last one, so a late answer has no way onto the screen. */
export class Answer {
  value = null;
  error = null;
  #key = null;
  #current = new AbortController();
  #reload = null;

  /** `load(api, question, preview)` gives the value, and may `preview` a part while there is none. `onChange` is told of each, and of a failure. */
  constructor(api, { load, onChange, pauseMs = 750, backOff }) {
    Object.assign(this, { api, load, onChange, pauseMs, backOff });
  }

  /** A null question asks for nothing. Says whether the question is new. */
  ask(question) {
    const key = JSON.stringify([this.api.picked, question]);
    if (key === this.#key) return false;
    this.#current.abort();
    this.#current = new AbortController();
    [this.#key, this.value, this.error] = [key, null, null];
    const api = this.api.within(this.#current.signal);
    this.#reload = question && throttled(() => this.#fetch(api, question), this.pauseMs, this.backOff);
    this.refresh();
    return true;
  }

  /** Asks again, and keeps the value meanwhile. */
  refresh = () => this.#reload?.();

  async #fetch(api, question) {
    if (api.signal.aborted) return;
    const preview = (part) => {
      if (this.value !== null || api.signal.aborted) return;
      this.value = part;
      this.onChange();
    };
    let outcome;
    try {
      outcome = { value: await this.load(api, question, preview), error: null };
    } catch (error) {
      outcome = { error };
    }
    if (api.signal.aborted) return;
    Object.assign(this, outcome);
    this.onChange();
  }
}
