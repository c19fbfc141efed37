// Draws the dependency graph in columns, each component to the left of what it uses.

import { fill, html, svg } from "./dom.js";
import { clip, count, kindOf, nameOf, unversioned } from "./format.js";
import { empty } from "./widgets.js";

const MAX_NODES = 120;
const [WIDTH, HEIGHT, COLUMN, ROW, MARGIN] = [144, 42, 196, 60, 16];

function matcher(pattern) {
  const escaped = pattern.replace(/[.+^${}()|\\]/g, "\\$&").replaceAll("*", ".*").replaceAll("?", ".").replaceAll("[!", "[^");
  try {
    return new RegExp(`^${escaped}$`);
  } catch {
    return /(?!)/;
  }
}

/** What each component is built from, and the tools and models that it may call. */
export function edgesOf(components) {
  const meant = new Map(components.flatMap(({ id }) => [[unversioned(id), id], [id, id]]));
  const named = (kind, name) => {
    if (!/[*?[]/.test(name)) return meant.get(`${kind}:${name}`) ?? [];
    const pattern = matcher(`${kind}:${name}`);
    return components.map(({ id }) => id).filter((id) => pattern.test(unversioned(id)));
  };
  return components.flatMap(({ id: from, dependencies, metadata }) => {
    const built = new Set(dependencies.map((id) => meant.get(id) ?? id));
    const called = new Set(["tool", "model"].flatMap((kind) => (metadata[`${kind}s`] ?? []).flatMap((name) => named(kind, name))));
    return [...new Set([...built, ...called])].map((to) => ({ from, to, built: built.has(to) }));
  });
}

function place(ids, edges) {
  const users = new Map(ids.map((id) => [id, []]));
  for (const { from, to } of edges) users.get(to).push(from);
  const depths = new Map();
  const depth = (id) => {
    if (!depths.has(id)) {
      depths.set(id, 0); // ends a cycle
      depths.set(id, Math.max(-1, ...users.get(id).map(depth)) + 1);
    }
    return depths.get(id);
  };
  const columns = [];
  for (const id of ids) (columns[depth(id)] ??= []).push(id);
  const filled = columns.filter(Boolean);
  const tallest = Math.max(...filled.map((column) => column.length));
  const places = new Map();
  const pull = (id) => users.get(id).reduce((sum, user) => sum + (places.get(user)?.y ?? 0), 0) / (users.get(id).length || 1);
  filled.forEach((column, across) => {
    const top = MARGIN + (Math.min(tallest - column.length, 8) * ROW) / 2;
    column.sort((a, b) => pull(a) - pull(b)).forEach((id, down) => places.set(id, { x: MARGIN + across * COLUMN, y: top + down * ROW }));
  });
  return { places, width: (filled.length - 1) * COLUMN + WIDTH + 2 * MARGIN, height: (tallest - 1) * ROW + HEIGHT + 2 * MARGIN };
}

function arrow(start, end) {
  const [x1, y1, x2, y2] = [start.x + WIDTH, start.y + HEIGHT / 2, end.x, end.y + HEIGHT / 2];
  return `M${x1} ${y1}C${x1 + 26} ${y1} ${x2 - 32} ${y2} ${x2 - 6} ${y2}H${x2}m-5 -3l5 3l-5 3`;
}

/** A graph that is too large to read is cut down to the picked component and its neighbours. */
export function drawGraph(box, components, allEdges, picked, onPick) {
  const layers = new Map(components.map(({ id, layer }) => [id, layer]));
  const touches = ({ from, to }) => from === picked || to === picked;
  const all = [...new Set([...layers.keys(), ...allEdges.map(({ to }) => to)])];
  const large = all.length > MAX_NODES;
  if (!all.length) return fill(box, empty("There is nothing to draw."));
  if (large && !picked) return fill(box, empty(`${count(all.length)} components are too many to draw. Pick one to see its neighbours.`));
  const near = new Set([picked, ...allEdges.filter(touches).flatMap(({ from, to }) => [from, to])]);
  const ids = large ? [...near].slice(0, MAX_NODES) : all;
  const drawn = new Set(ids);
  const edges = allEdges.filter(({ from, to }) => drawn.has(from) && drawn.has(to));
  const { places, width, height } = place(ids, edges);

  const line = (edge) =>
    svg("path", { class: "edge", d: arrow(places.get(edge.from), places.get(edge.to)), "data-built": edge.built, "data-near": touches(edge) });
  const node = (id) =>
    svg(
      "g",
      {
        class: "node",
        transform: `translate(${places.get(id).x} ${places.get(id).y})`,
        role: "button",
        tabindex: 0,
        "aria-label": id,
        "aria-pressed": id === picked,
        "data-layer": layers.get(id) ?? "missing",
        click: () => onPick(id),
        keydown: (event) => {
          if (event.key !== "Enter" && event.key !== " ") return;
          event.preventDefault();
          onPick(id);
        },
      },
      svg("title", {}, id),
      svg("rect", { width: WIDTH, height: HEIGHT, rx: 6 }),
      svg("text", { x: 10, y: 16, class: "kind", "data-kind": kindOf(id) }, kindOf(id)),
      svg("text", { x: WIDTH - 10, y: 16, class: "from" }, layers.get(id) ?? "missing"),
      svg("text", { x: 10, y: 33 }, clip(nameOf(id), 17)),
    );

  const frame = { width, viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "Dependencies" };
  const drawing = svg("svg", frame, edges.map(line), ids.map(node));
  drawing.style.minWidth = `${width * 0.75}px`; // it shrinks to fit while it stays legible, and then scrolls
  const hadFocus = box.contains(document.activeElement);
  fill(
    box,
    large && html("p", { class: "notice" }, `Showing ${count(ids.length)} of ${count(all.length)} components: this one and its neighbours.`),
    drawing,
  );
  if (hadFocus) box.querySelector('[aria-pressed="true"]')?.focus();
}
