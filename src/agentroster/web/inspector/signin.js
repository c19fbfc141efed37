// What the page shows to a caller whom the server refuses.

import { html } from "./dom.js";
import { tokenIn } from "./token.js";
import { problem } from "./widgets.js";

export function signInForm(error, { hadToken, onToken }) {
  const given = {
    type: "password",
    required: "",
    autocomplete: "off",
    pattern: " *[!-~]+ *",
    "aria-label": "Token",
    placeholder: "Token or address",
  };
  const input = html("input", given);
  const submit = (event) => {
    event.preventDefault();
    onToken(tokenIn(input.value.trim()) ?? input.value.trim());
  };
  const advice = hadToken
    ? "The server does not accept this token. It prints a new one each time that it starts. Paste that here to go on where you were."
    : "Paste the token or the address that the server printed. If this page is part of a site, sign in there.";
  return html(
    "form",
    { id: "sign-in", class: "pane", submit },
    html("h2", {}, hadToken ? "Sign in again" : "You are signed out"),
    hadToken && problem(`The server said: ${error.message}.`),
    html("p", {}, advice),
    html("div", { class: "line" }, input, html("button", { class: "primary" }, "Sign in")),
  );
}
