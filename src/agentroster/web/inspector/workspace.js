// One caller's panes. They are made once, render the state when it changes, and hear the event stream.

import { ComponentsView } from "./components.js";
import { noteConnection } from "./connection.js";
import { fill } from "./dom.js";
import { currentView } from "./header.js";
import { TryBox } from "./invoke.js";
import { RunPane } from "./run.js";
import { RunList } from "./runs.js";
import { state, watch } from "./state.js";
import { follow } from "./stream.js";
import { UsageView } from "./usage.js";

export function openWorkspace(main, api) {
  const root = document.importNode(document.getElementById("workspace").content, true);
  const elements = new Map([...root.querySelectorAll("[id]")].map((element) => [element.id, element]));
  const find = (id) => elements.get(id);
  fill(main, root);

  // While the caller's own run has no id yet, the newest may be somebody else's, and must not open in its place.
  const tryBox = new TryBox(find, api, { onStatus: () => [runs, run].forEach((pane) => pane.render()) });
  const runs = new RunList(find, api, { onLoad: () => run.render(), mayFollow: () => !tryBox.awaitsItsRun });
  const run = new RunPane(find, api, { shown: () => runs.shown });
  const panes = [tryBox, runs, run, new ComponentsView(find, api), new UsageView(find, api)];
  const refresh = () => panes.forEach((pane) => pane.refresh());
  const handlers = {
    onEvent: (event) => panes.forEach((pane) => pane.hear(event)),
    onGap() {
      find("gap").hidden = false;
      refresh();
    },
    onState(stream) {
      noteConnection({ stream });
      if (stream === "live")
        refresh(); // for what happened before the stream began
      else api.checkAccess(); // which finds out whether the server is away, or has a new token
    },
  };

  let listening = new AbortController();
  let heard = null;
  function listen() {
    if (heard === JSON.stringify(api.picked)) return;
    heard = JSON.stringify(api.picked);
    listening.abort();
    listening = new AbortController();
    noteConnection({ stream: "connecting" });
    follow(api.within(listening.signal), handlers);
  }

  find("gap")
    .querySelector("button")
    .addEventListener("click", () => (find("gap").hidden = true));
  watch(() => {
    Object.assign(main.dataset, { view: currentView(), pane: state.pane });
    listen();
    for (const pane of panes) pane.render();
  }, api.signal);
}
