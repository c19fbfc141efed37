// The usage view's bars. They are plain elements, so their text keeps its size on any screen.

import { html, span } from "./dom.js";
import { count, total } from "./format.js";

const dayInWords = (time) =>
  new Date(time).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
const percent = (part, whole) => `${Math.min(100, (100 * part) / (whole || 1))}%`;

export function spendChart(days) {
  const highest = Math.max(...days.map((day) => Number(day.known_cost)));
  const sum = (field) => days.reduce((all, day) => all + Number(day[field]), 0);
  const column = ({ day, known_cost: cost, unpriced, requests }) => {
    const words = `${dayInWords(day)}: ${total(cost, !unpriced)}, requests: ${count(requests)}`;
    const bar = requests > 0 && span("column");
    if (bar) bar.style.height = percent(cost, highest);
    return html("div", { role: "img", "aria-label": words, title: words }, bar);
  };
  return [
    html(
      "p",
      { class: "sum" },
      html("b", {}, total(sum("known_cost"), !sum("unpriced"))),
      span("hint", `Requests: ${count(sum("requests"))}`),
    ),
    span("hint", `Highest day: ${total(highest)}`),
    html("div", { class: "chart", role: "group", "aria-label": "Spend by day" }, days.map(column)),
    html(
      "p",
      { class: "line hint" },
      [days[0], days[days.length >> 1], days.at(-1)].map(({ day }) => span("date", dayInWords(day))),
    ),
  ];
}

export function budgetBar({ tenant, user, by_user: isByUser, unit, per, limit, spent, held, renews, set_by: setBy }) {
  const amount = (value) => (unit === "usd" ? total(value) : count(Number(value)));
  const whose = [tenant, isByUser && (user ?? "each user")].filter(Boolean).join(" · ") || "The app";
  const size = `${amount(limit)}${unit === "usd" ? "" : " tokens"} a ${per}`;
  if (isByUser && user == null)
    return html(
      "div",
      { class: "budget" },
      html("p", { class: "line" }, html("b", {}, whose), size),
      span("hint", "An operator can name a user at the top to see their share."),
    );
  const share = Number(limit) ? spent / limit : 1;
  const level = share >= 1 ? "spent" : share >= 0.8 ? "nearly spent" : "";
  const words = `${amount(spent)} of ${size}`;
  const parts = Object.entries({ spent, held }).map(([name, value]) => {
    const part = span(name);
    part.style.width = percent(value, Number(limit));
    return part;
  });
  const meter = {
    class: "meter",
    role: "meter",
    "aria-label": `${whose}, ${size}`,
    "aria-valuenow": Math.min(100, Math.round(100 * share)),
    "aria-valuetext": words,
  };
  const notes = [
    level,
    Number(held) > 0 && `${amount(held)} held`,
    `set by the ${setBy}`,
    `renews ${dayInWords(renews)}`,
  ];
  return html(
    "div",
    { class: "budget", "data-level": level },
    html("p", { class: "line" }, html("b", {}, whose), words),
    html("div", meter, parts),
    span("hint", notes.filter(Boolean).join(" · ")),
  );
}
