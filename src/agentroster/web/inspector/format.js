// Turns ids, times and amounts into short text.

export const kindOf = (id) => id.split(":")[0];
export const unversioned = (id) => id.split("@")[0];
export const nameOf = (id) => id.slice(id.indexOf(":") + 1);
export const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
export const count = (number) => number.toLocaleString("en");
export const plain = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

export function duration(ms) {
  if (ms == null) return "";
  if (ms < 999.5) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  return ms < 60_000 ? `${(ms / 1000).toFixed(2)} s` : `${Math.floor(ms / 60_000)} min ${Math.floor(ms / 1000) % 60} s`;
}

/** A cost that lacks some prices is a lower bound, and must not pass for the whole. */
export function money(cost, complete = true) {
  const amount = Number(cost);
  if (!amount) return complete ? "" : "unpriced";
  const digits = amount < 1 ? { maximumSignificantDigits: 3 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `${complete ? "" : "≥ "}$${amount.toLocaleString("en", digits)}`;
}

export function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString([], { hourCycle: "h23" }) : date.toLocaleString([], { hourCycle: "h23" });
}

export const sentence = (clause) => `${clause[0].toUpperCase()}${clause.slice(1)}.`;
export const shortId = (id) => id.slice(0, 8);

/** A total, which is shown even if it is nothing. */
export const total = (cost, complete) => money(cost, complete) || "$0";

/** The address holds times in UTC, so that a link means the same everywhere. A form's control has local ones. */
export const fromLocalTime = (text) => new Date(text).toJSON() ?? "";

export function toLocalTime(time) {
  const date = new Date(time);
  return new Date(date - date.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 16) ?? "";
}
