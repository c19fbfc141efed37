// Who depends on whom, among the rows of the table of components.

function matcher(pattern) {
  const escaped = pattern
    .replace(/[.+^${}()|\\]/g, "\\$&")
    .replaceAll("*", ".*")
    .replaceAll("?", ".")
    .replaceAll("[!", "[^");
  try {
    return new RegExp(`^${escaped}$`);
  } catch {
    return /(?!)/;
  }
}

/** What each component is built from, and the tools and models that it may call. */
export function edgesOf(rows) {
  const ids = new Set(rows.map(({ id }) => id));
  const named = (name) => {
    const normal = name.toLowerCase().replace(/[-.]/g, "_");
    if (!/[*?[]/.test(name)) return ids.has(normal) ? normal : [];
    const pattern = matcher(normal);
    return [...ids].filter((id) => pattern.test(id));
  };
  return rows.flatMap(({ id: from, built_from, may_call }) => {
    const built = new Set(built_from);
    return [...new Set([...built, ...may_call.flatMap(named)])].map((to) => ({ from, to, built: built.has(to) }));
  });
}

/** All that depends on a component, at any distance. */
export function dependentsOf(id, edges) {
  const users = Map.groupBy(edges, ({ to }) => to);
  const found = new Set([id]);
  for (const each of found) for (const { from } of users.get(each) ?? []) found.add(from);
  found.delete(id);
  return found;
}
