// Why a model was chosen, from the events of its resolution.

import { html } from "./dom.js";
import { plain } from "./format.js";
import { label, mark, section } from "./widgets.js";

const LATEST_STEPS = 20;
const REJECTIONS = ["model.resolution_candidate_rejected", "model.override_skipped"];
const OUTCOMES = ["model.resolved", "model.resolution_failed"];

const isStep = (event) => REJECTIONS.includes(event.kind) || OUTCOMES.includes(event.kind);
const words = (name) => plain(name).replaceAll("_", " ");

/** For a model call, the last resolution before it that chose its model. For anything else, those made in it. */
function stepsFor(entry) {
  if (entry.notes) return isStep(entry.first) ? entry.parent.events.filter(isStep) : [];
  if (entry.started?.kind !== "model.started") return entry.events.filter(isStep);
  for (let node = entry; node; node = node.parent) {
    const steps = node.events.filter((event) => isStep(event) && (node === entry || event.at <= entry.started.at));
    const last = steps.findLastIndex(
      (event) => event.kind === "model.resolved" && event.component === entry.started.component,
    );
    if (last < 0) continue;
    return steps.slice(steps.slice(0, last).findLastIndex((event) => OUTCOMES.includes(event.kind)) + 1, last + 1);
  }
  return [];
}

function step({ kind, component, payload }) {
  const chosen = kind === "model.resolved";
  const source = payload.source ? ` (${words(payload.source)})` : "";
  let text = `Passed over${source}: ${plain(payload.detail ?? payload.reason)}`;
  if (chosen)
    text = `Chosen${source}${payload.model_id ? `: ${[payload.provider, payload.model_id].filter(Boolean).join("/")}` : ""}`;
  if (kind === "model.resolution_failed") text = plain(payload.error);
  return html(
    "li",
    {},
    mark(chosen ? "completed" : "cancelled"),
    html("div", {}, label(component ?? "No model"), html("p", {}, text)),
  );
}

export function whyThisModel(entry) {
  const steps = stepsFor(entry).slice(-LATEST_STEPS);
  return steps.length > 0 && section("Why this model", html("ol", { class: "steps" }, steps.map(step)));
}
