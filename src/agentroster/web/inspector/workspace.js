// Wires the panes of one tenant and user to each other and to the event stream.

import { ComponentsPane } from "./components.js";
import { TryBox } from "./invoke.js";
import { RunList } from "./runs.js";
import { follow } from "./stream.js";
import { TreePane } from "./tree.js";

/** Each workspace has elements of its own, so a late answer for an earlier tenant has no way onto the screen. */
export function createWorkspace(api, { canInvoke, onState }) {
  const root = document.importNode(document.getElementById("workspace").content, true);
  const elements = new Map([...root.querySelectorAll("[id]")].map((element) => [element.id, element]));
  const find = (id) => elements.get(id);

  const tree = new TreePane(find, api, { onTouch: () => runs.stay() });
  const runs = new RunList(find, api, { onOpen: (runId) => tree.open(runId) });
  const tryBox = new TryBox(find, api, { allowed: canInvoke, onRun: (runId) => runs.open(runId) });
  const components = new ComponentsPane(find, api, { onLoad: (all) => tryBox.offer(all) });
  const reload = () => Promise.all([runs.refresh(), components.refresh(), tree.reload()]);

  find("gap").querySelector("button").addEventListener("click", () => (find("gap").hidden = true));
  reload();
  follow(api, {
    onEvent(event) {
      for (const pane of [tryBox, runs, tree, components]) pane.hear(event);
    },
    onGap() {
      find("gap").hidden = false;
      reload();
    },
    onState(state) {
      onState(state);
      if (state === "live") reload(); // for what happened before the stream began
    },
  });
  return root;
}
