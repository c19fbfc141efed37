// Draws the dependency graph in rows, each component above what it uses.
// A row that is wider than the pane wraps, so the drawing is never scaled and never cut off.

import { fill, html, svg } from "./dom.js";
import { clip, count, kindOf, nameOf } from "./format.js";
import { empty } from "./widgets.js";

const MAX_NODES = 120;
const [NARROWEST, WIDEST, HEIGHT, GAP, STEP, MARGIN] = [124, 176, 44, 16, 80, 14];
const CHARACTER_WIDTH = 7.6;

/** What neither uses nor is used comes last. */
function levelsOf(ids, users) {
  const depths = new Map();
  const depth = (id) => {
    if (!depths.has(id)) {
      depths.set(id, 0); // ends a cycle
      depths.set(id, Math.max(-1, ...users.get(id).map(depth)) + 1);
    }
    return depths.get(id);
  };
  const connected = new Set([...users].flatMap(([id, own]) => (own.length ? [id, ...own] : [])));
  const levels = [];
  for (const id of connected) (levels[depth(id)] ??= []).push(id);
  return [...levels.filter(Boolean), ids.filter((id) => !connected.has(id))];
}

function place(ids, edges, room) {
  const users = new Map(ids.map((id) => [id, []]));
  for (const { from, to } of edges) users.get(to).push(from);
  const inner = room - 2 * MARGIN + GAP;
  const across = Math.max(1, Math.floor(inner / (NARROWEST + GAP)));
  const width = Math.min(WIDEST, inner / across - GAP);
  const places = new Map();
  const pull = (id) =>
    users.get(id).reduce((sum, user) => sum + (places.get(user)?.x ?? 0), 0) / (users.get(id).length || 1);
  let y = MARGIN;
  for (const level of levelsOf(ids, users)) {
    level.sort((a, b) => pull(a) - pull(b));
    for (let start = 0; start < level.length; start += across, y += STEP) {
      const line = level.slice(start, start + across);
      const left = (room - across * (width + GAP) + GAP) / 2 + Math.floor((across - line.length) / 2) * (width + GAP);
      line.forEach((id, column) => places.set(id, { x: left + column * (width + GAP), y }));
    }
  }
  return { places, width, height: y - STEP + HEIGHT + MARGIN };
}

/** An arrow that passes a row goes down the gap between two columns, so that it never seems to end on the way. */
function arrow(start, end, width) {
  const [x1, y1, x2, y2] = [start.x + width / 2, start.y + HEIGHT, end.x + width / 2, end.y];
  const between = STEP - HEIGHT;
  const bend = (fromX, fromY, toX, toY) => `C${fromX} ${(fromY + toY) / 2} ${toX} ${(fromY + toY) / 2} ${toX} ${toY}`;
  const gap = x1 < x2 ? end.x - GAP / 2 : end.x + width + GAP / 2;
  const way =
    y2 - y1 > between
      ? `${bend(x1, y1, gap, y1 + between)}V${y2 - between}${bend(gap, y2 - between, x2, y2 - 6)}`
      : bend(x1, y1, x2, y2 - 6);
  return `M${x1} ${y1}${way}V${y2}m-3 -5l3 5l3 -5`;
}

/** `standings` has a word for each component. A graph that is too large to read is cut down to what the picked one touches. */
export function drawGraph(box, { standings, edges: allEdges, picked, dependents, onPick }) {
  const all = [...new Set([...standings.keys(), ...allEdges.map(({ to }) => to)])];
  const large = all.length > MAX_NODES;
  if (!all.length) return fill(box, empty("There is nothing to draw."));
  if (large && !picked)
    return fill(box, empty(`${count(all.length)} components are too many to draw. Pick one to see its neighbours.`));
  const used = allEdges.filter(({ from }) => from === picked).map(({ to }) => to);
  const ids = large ? [...new Set([picked, ...dependents, ...used])].slice(0, MAX_NODES) : all;
  const drawn = new Set(ids);
  const edges = allEdges.filter(({ from, to }) => drawn.has(from) && drawn.has(to));
  const room = Math.max(box.clientWidth, NARROWEST + 2 * MARGIN);
  const { places, width, height } = place(ids, edges, room);

  const line = ({ from, to, built }) =>
    svg("path", {
      class: "edge",
      d: arrow(places.get(from), places.get(to), width),
      "data-built": built,
      "data-dependent": to === picked || dependents.has(to),
    });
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
        "data-dependent": dependents.has(id),
        "data-standing": standings.get(id) ?? "missing",
        click: () => onPick(id),
        keydown: (event) => {
          if (event.key !== "Enter" && event.key !== " ") return;
          event.preventDefault();
          onPick(id);
        },
      },
      svg("title", {}, id),
      svg("rect", { width, height: HEIGHT, rx: 6 }),
      svg("text", { x: 8, y: 17, class: "kind", "data-kind": kindOf(id) }, kindOf(id)),
      svg("text", { x: width - 8, y: 17, class: "from" }, standings.get(id) ?? "missing"),
      svg("text", { x: 8, y: 35 }, clip(nameOf(id), Math.floor((width - 12) / CHARACTER_WIDTH))),
    );

  const focused = box.contains(document.activeElement) && document.activeElement.ariaLabel;
  fill(
    box,
    large &&
      html(
        "p",
        { class: "notice" },
        `Showing ${count(ids.length)} of ${count(all.length)} components: this one, what it uses, and what depends on it.`,
      ),
    svg("svg", { width: room, height, role: "group", "aria-label": "Dependencies" }, edges.map(line), ids.map(node)),
  );
  if (focused) [...box.querySelectorAll(".node")].find((each) => each.ariaLabel === focused)?.focus();
}
