// The small pieces that several panes show.

import { html, span } from "./dom.js";
import { clip, plain } from "./format.js";

const MAX_TEXT = 50_000;
const MARKS = { completed: "✓", failed: "✕", running: "●", cancelled: "–", paused: "‖", lost: "!" };

export const mark = (status) =>
  html("span", { class: "mark", "data-status": status, role: "img", "aria-label": status }, MARKS[status] ?? "?");

export const empty = (text) => html("p", { class: "empty" }, text);

export const problem = (text, retry) =>
  html(
    "div",
    { class: "problem", role: "alert" },
    text,
    retry && html("button", { type: "button", click: retry }, "Retry"),
  );

export const notice = (text) => html("p", { class: "notice" }, text);

/** What stands in for an `Answer` that has failed or has not come yet, or null. */
export function pending({ value, error, refresh }) {
  if (error) return problem(error.message, refresh);
  return value ? null : empty("Loading…");
}

export const section = (title, ...content) => [html("h3", {}, title), content];

/** A list of the facts that have a value. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return html(
    "dl",
    {},
    known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

export const code = (value) => html("pre", {}, clip(plain(value), MAX_TEXT));

export const prose = (text) => html("p", { class: "prose" }, clip(plain(text), MAX_TEXT));

export const folded = (title, value) => html("details", {}, html("summary", {}, title), code(value));

export function isWithheld(value) {
  return value?.constructor === Object && Object.keys(value).sort().join() === "size,type";
}

/** Content, or the summary that a server without `content=True` sends in its place. */
export function content(value) {
  if (!isWithheld(value)) return code(value);
  const size = value.size == null ? "" : ` of size ${plain(value.size)}`;
  return html(
    "p",
    { class: "hint" },
    `${plain(value.type)}${size}. Content is withheld unless the server has content=True.`,
  );
}

/** How a tenant stands with a component, and the version that it gets. */
export const standing = ({ standing, version, rule }) =>
  html(
    "span",
    { class: "standing", "data-standing": standing },
    standing,
    version && [" ", html("b", {}, `@${version}`)],
    ["canary", "pinned"].includes(rule) && ` ${rule}`,
  );

/** A component's id, with its kind in that kind's colour. */
export function label(id) {
  const end = id.indexOf(":") + 1;
  return span(
    "name",
    html("span", { class: "kind", "data-kind": id.slice(0, end).replace(":", "") }, id.slice(0, end)),
    id.slice(end),
  );
}
