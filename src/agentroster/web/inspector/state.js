// The page's one state, which the address holds. Controls change it with `go` or a `link`, and views render it.

const FIELDS = [
  ...["view", "tenant", "user"],
  ...["run", "span", "pane", "search", "status", "agent", "thread", "since", "until", "before"],
  ...["component", "of", "filter", "from"],
  "days",
];
const watchers = new Set();

/** Each field is a string, which is empty unless the address gives it. */
export let state = read();

/** What names a place among one tenant's or user's runs, and so means nothing among another's. */
export const NO_PLACE = { run: "", span: "", pane: "", before: "", of: "" };
export const NOTHING = Object.fromEntries(FIELDS.map((name) => [name, ""]));

function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.freeze(Object.fromEntries(FIELDS.map((name) => [name, given.get(name) ?? ""])));
}

export function link(changes) {
  const fields = Object.entries({ ...state, ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(fields)}`;
}

/** With `replace`, Back skips the state that is left, as it should after a key press. */
export function go(changes, { replace = false } = {}) {
  const hash = link(changes);
  const address = location.pathname + location.search + (hash === "#" ? "" : hash);
  history[replace || hash === link({}) ? "replaceState" : "pushState"](null, "", address);
  followAddress();
}

export function followAddress() {
  state = read();
  for (const render of [...watchers]) render();
}

/** Calls `render` now and after each change, until `signal` ends. */
export function watch(render, signal) {
  watchers.add(render);
  signal.addEventListener("abort", () => watchers.delete(render));
  render();
}

/** Keeps a form's control and a field equal. What is being typed is left alone until the field itself changes. */
export function bind(
  control,
  name,
  signal,
  { also = {}, typed = false, toField = (text) => text.trim(), toControl = String } = {},
) {
  let shown = null;
  watch(() => {
    const isTyped = document.activeElement === control && toField(control.value) === state[name];
    if (shown !== state[name] && !isTyped) control.value = toControl(state[name]);
    shown = state[name];
  }, signal);
  const commit = () => {
    const value = toField(control.value);
    if (value !== state[name]) go({ ...also, [name]: value }, { replace: typed && Boolean(state[name]) });
  };
  control.addEventListener(typed ? "input" : "change", commit, { signal });
}
