// Says how the page and its server stand: in a word in the header, and with what to do about it below.

import { say } from "./dom.js";

const WORDS = {
  connecting: "Connecting…",
  live: "Live",
  reconnecting: "Reconnecting…",
  refused: "Access refused",
  silent: "Not answering",
};
const ADVICE = {
  silent:
    "The server is not answering. It may be frozen or overloaded, so what you see may be out of date. The page goes on by itself when it answers.",
  away: `The server cannot be reached. Start it again at ${location.host}, and the page goes on by itself. If it now has another address, open that one.`,
};

const facts = { stream: "", server: "" };

/** `stream` is a state of `follow`. `server` is `silent`, `away` or empty, as the last request for `/access` found it. */
export function noteConnection(changes) {
  Object.assign(facts, changes);
  const word = { silent: "silent", away: "reconnecting" }[facts.server] ?? facts.stream;
  say(document.getElementById("connection"), WORDS[word]).dataset.state = word;
  say(document.getElementById("advice"), ADVICE[facts.server]).hidden = !facts.server;
  document.body.dataset.server = facts.server;
}
