// What is known of one node of a run tree, or of the events in one note.

import { Answer } from "./answer.js";
import { conversation } from "./conversation.js";
import { fill, html } from "./dom.js";
import { clock, count, duration, money, plain } from "./format.js";
import { whyThisModel } from "./resolution.js";
import { inWords } from "./tree.js";
import { content, empty, facts, folded, isWithheld, label, mark, pending, section } from "./widgets.js";

const LATEST_EVENTS = 50;

const hasMessages = ({ started }) =>
  started?.kind === "model.started" && started.payload.input != null && !isWithheld(started.payload.input);

export class DetailsPane {
  #entry = null;
  #drawn = null;
  #spoken = html("div");

  constructor(find, api) {
    this.pane = find("details");
    this.messages = new Answer(api, { load: loadMessages, onChange: () => this.#speak() });
  }

  /** Redraws only what changes, so that text stays selected and sections stay open. */
  show(runId, entry) {
    this.#entry = entry;
    const question =
      entry && hasMessages(entry) ? { runId, ids: [entry.started.id, entry.ended?.id].filter(Boolean) } : null;
    if (this.messages.ask(question)) this.#speak();
    const drawn = JSON.stringify([
      entry?.key,
      entry?.started?.id,
      entry?.status,
      entry?.usage,
      (entry?.notes ?? entry?.events)?.length,
    ]);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    if (!entry) fill(this.pane, empty("Pick a row of the tree to see its details."));
    else if (entry.notes)
      fill(
        this.pane,
        html("h2", {}, entry.first.kind),
        html("p", {}, inWords(entry.first)),
        whyThisModel(entry),
        events(entry.notes),
      );
    else fill(this.pane, describe(entry, this.#spoken));
  }

  /** An input in no known form of messages is shown as it is. */
  #speak() {
    const { value } = this.messages;
    fill(
      this.#spoken,
      pending(this.messages) || (value.length ? conversation(value) : content(this.#entry.started.payload.input)),
    );
  }
}

async function loadMessages(api, { runId, ids }) {
  const load = (id) => api.get(`runs/${encodeURIComponent(runId)}/events/${encodeURIComponent(id)}/messages`);
  return (await Promise.all(ids.map(load))).flat();
}

function describe(node, spoken) {
  const { first, started, ended, usage } = node;
  const streamed = node.events.filter(
    (event) => event.kind === "model.delta" && typeof event.payload.delta === "string",
  );
  const sections = (parts) =>
    Object.entries(parts).map(([title, value]) => value !== undefined && section(title, content(value)));
  const { output, response, update } = ended?.payload ?? {};
  const exchange = hasMessages(node)
    ? section("Conversation", folded("JSON", { input: started.payload.input, response, output }), spoken)
    : sections({ Input: started?.payload.input, Output: output, Update: update });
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
    exchange,
    node.status !== "completed" &&
      sections({ "Streamed text": streamed.map((event) => event.payload.delta).join("") || undefined }),
    events([started, ...node.events, ended].filter(Boolean)),
  ];
}

function failure({ error, error_message: message }) {
  const text = isWithheld(message) ? content(message) : html("p", {}, plain(message));
  return html("div", { class: "problem" }, html("b", {}, plain(error)), text);
}

function events(all) {
  const title = all.length > LATEST_EVENTS ? `Events (the last ${LATEST_EVENTS} of ${count(all.length)})` : "Events";
  return section(
    title,
    all.slice(-LATEST_EVENTS).map(({ at, ...event }) => folded(event.kind, event)),
  );
}
