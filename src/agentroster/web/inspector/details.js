// What is known of one node of a run tree, or of the events in one note.

import { fill, html } from "./dom.js";
import { clock, count, duration, money, plain } from "./format.js";
import { whyThisModel } from "./resolution.js";
import { content, empty, facts, folded, isWithheld, label, mark, section } from "./widgets.js";

const LATEST_EVENTS = 50;

export function showDetails(pane, entry) {
  if (!entry) fill(pane, empty("Pick a row of the tree to see its details."));
  else if (entry.notes) fill(pane, html("h2", {}, entry.first.kind), whyThisModel(entry), events(entry.notes));
  else fill(pane, describe(entry));
}

function describe(node) {
  const { first, started, ended, usage } = node;
  const streamed = node.events.filter((event) => event.kind === "model.delta" && typeof event.payload.delta === "string");
  const parts = {
    Input: started?.payload.input,
    Output: ended?.payload.output,
    Update: ended?.payload.update,
    "Streamed text": streamed.map((event) => event.payload.delta).join("") || undefined,
  };
  return [
    html("h2", {}, mark(node.status), label(node.name)),
    node.status === "failed" && failure(ended.payload),
    facts({
      Status: node.status,
      Started: started && clock(started.time),
      Time: duration(node.ms),
      Cost: money(usage.cost, usage.complete),
      Tokens: usage.input + usage.output ? `${count(usage.input)} in, ${count(usage.output)} out` : null,
      Tenant: first.tenant,
      User: first.user,
      Thread: first.run.thread_id,
      Tags: first.tags.join(", "),
      Run: html("code", {}, first.run.run_id),
    }),
    whyThisModel(node),
    Object.entries(parts).map(([title, value]) => value !== undefined && section(title, content(value))),
    events([started, ...node.events, ended].filter(Boolean)),
  ];
}

function failure({ error, error_message: message }) {
  const text = isWithheld(message) ? content(message) : html("p", {}, plain(message));
  return html("div", { class: "problem" }, html("b", {}, plain(error)), text);
}

function events(all) {
  const title = all.length > LATEST_EVENTS ? `Events (the last ${LATEST_EVENTS} of ${count(all.length)})` : "Events";
  return section(title, all.slice(-LATEST_EVENTS).map(({ at, ...event }) => folded(event.kind, event)));
}
