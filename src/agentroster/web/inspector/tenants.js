// Which tenants a view shows side by side: the picked one, or else a few of them at a time.

import { fill, html } from "./dom.js";
import { count } from "./format.js";
import { go, state } from "./state.js";

const AT_ONCE = 8;

export class TenantPages {
  #start = 0;

  constructor(box, api) {
    const turn = (text, step) =>
      html("button", { type: "button", click: () => go({ from: String(this.#start + step || "") }) }, text);
    Object.assign(this, {
      box,
      api,
      words: html("span", { class: "hint" }),
      back: turn("Previous", -AT_ONCE),
      on: turn("Next", AT_ONCE),
    });
    fill(box, this.back, this.words, this.on);
  }

  /** Gives their ids. An empty one stands for the app, where there is no tenant. */
  render() {
    const { access, picked } = this.api;
    const all = picked.tenant ? [picked.tenant] : access.tenants;
    const wanted = Math.min(Math.max(0, Number(state.from) || 0), Math.max(0, all.length - 1));
    this.#start = wanted - (wanted % AT_ONCE);
    const shown = all.slice(this.#start, this.#start + AT_ONCE);
    this.box.hidden = all.length <= AT_ONCE;
    this.back.disabled = this.#start === 0;
    this.on.disabled = this.#start + AT_ONCE >= all.length;
    fill(
      this.words,
      `Tenants ${count(this.#start + 1)} to ${count(this.#start + shown.length)} of ${count(all.length)}`,
    );
    return shown.length ? shown : [""];
  }
}
