// Flattens a run tree to the rows that show it: its nodes, and between them the events that matter.

/** One note for each kind and component, so that a thousand like events stay readable. */
function notes(node) {
  const groups = new Map();
  for (const event of node.events) {
    if (event.level === "trace" || event.level === "debug" || event.kind.startsWith("agent.child_")) continue;
    const key = `${node.key} ${event.kind} ${event.component}`;
    if (!groups.has(key)) groups.set(key, { key, first: event, parent: node, notes: [] });
    groups.get(key).notes.push(event);
  }
  return [...groups.values()];
}

/** Each row has an `entry`, which is a node or else has `notes`. What is inside a `closed` key is left out. */
export function outline(roots, closed) {
  const rows = [];
  const waiting = [];
  const queue = (entries, depth) => {
    for (let index = entries.length - 1; index >= 0; index--) {
      waiting.push({ key: entries[index].key, entry: entries[index], depth, position: index + 1, of: entries.length });
    }
  };
  queue(roots, 0);
  while (waiting.length) {
    const row = waiting.pop();
    const inside = row.entry.notes ? [] : [...row.entry.children, ...notes(row.entry)];
    row.expanded = inside.length ? !closed.has(row.key) : null;
    rows.push(row);
    if (row.expanded)
      queue(
        inside.sort((a, b) => a.first.at - b.first.at),
        row.depth + 1,
      );
  }
  return rows;
}
