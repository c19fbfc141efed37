// The questions of a paused call. It goes on once each has its answer.

import { fill, html } from "./dom.js";
import { code } from "./widgets.js";

/** `onAnswers` gets them as JSON text. */
export function questionsOf(pause, { canApprove, onAnswers }) {
  const answers = new Map();

  function question({ id, tool, arguments: given, value }) {
    const controls = html("div", { class: "line" });
    const answer = (words, json) => {
      answers.set(id, json);
      fill(controls, html("p", { class: "hint" }, words));
      if (answers.size < pause.questions.length) return;
      onAnswers(`{${[...answers].map(([id, json]) => `${JSON.stringify(id)}: ${json}`).join(", ")}}`);
    };
    if (!canApprove) fill(controls, html("p", { class: "hint" }, "Your access does not allow answering this."));
    else fill(controls, tool == null ? reply(answer) : verdict(answer));
    const asked = tool == null ? value : given;
    const title = tool == null ? "It asks" : `Approve ${tool}?`;
    return html(
      "div",
      { class: "asked", role: "group", "aria-label": title },
      html("b", {}, title),
      asked != null && code(asked),
      controls,
    );
  }

  const warning = "It cannot pause, so approving runs it again from its start.";
  return [pause.questions.map(question), pause.restarts && canApprove && html("p", { class: "hint" }, warning)];
}

/** A second click of a double click must not decide what has only just appeared under the pointer. */
const button = (text, act, style) =>
  html("button", { type: "button", class: style, click: (event) => event.detail > 1 || act() }, text);

function verdict(answer) {
  return [
    button("Refuse", () => answer("Refused.", '{"approved": false}')),
    button("Approve", () => answer("Approved.", '{"approved": true}'), "primary"),
  ];
}

function reply(answer) {
  const send = () => answer("Answered.", isJson(input.value) ? input.value : JSON.stringify(input.value));
  const keydown = (event) => event.key === "Enter" && send();
  const input = html("input", { "aria-label": "Your answer", placeholder: "JSON, or else text", keydown });
  return [input, button("Answer", send, "primary")];
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
