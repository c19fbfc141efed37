// A model's messages as a conversation. The server has put every framework's into one form.

import { html } from "./dom.js";
import { count, plain } from "./format.js";
import { code, prose } from "./widgets.js";

const LATEST_MESSAGES = 200;
const SPEAKERS = { system: "Instructions", user: "User", assistant: "Model", tool: "Tool" };

export function conversation(messages) {
  const parts = messages.flatMap((message) => message.parts);
  const tools = new Map(parts.filter((part) => part.type === "tool_call").map((call) => [call.id, call.name]));
  const turn = ({ role, parts }) =>
    html(
      "li",
      { "data-role": role },
      html("b", {}, Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role),
      parts.map((part) => said(part, tools)),
    );
  return [
    messages.length > LATEST_MESSAGES &&
      html("p", { class: "hint" }, `The last ${LATEST_MESSAGES} of ${count(messages.length)} messages.`),
    html("ol", { class: "conversation", "aria-label": "Conversation" }, messages.slice(-LATEST_MESSAGES).map(turn)),
  ];
}

/** A file is named and never fetched, since its address is whatever a user or a model wrote. */
function said(part, tools) {
  const aside = (text) => html("p", { class: "hint" }, text);
  switch (part.type) {
    case "text":
      return prose(part.content);
    case "reasoning":
      return [aside("thinks"), prose(part.content)];
    case "tool_call":
      return [aside(`calls ${plain(part.name)}`), code(part.arguments)];
    case "tool_call_response":
      return [aside(`${plain(tools.get(part.id) ?? "a tool")} returned`), code(part.response)];
    default:
      return aside(
        [part.modality ?? part.type, part.name, part.mime_type, part.uri].filter(Boolean).map(plain).join(" · "),
      );
  }
}
