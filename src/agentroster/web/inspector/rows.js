// A list or tree for mouse and keyboard, of which only the rows in view exist as elements.

import { fill, html } from "./dom.js";

const SPARE_ROWS = 8;

export class Rows {
  items = [];
  selected = null;
  #elements = new Map();
  #made = 0;

  /** Items have a `key`. `draw(item)` gives a row's `cells` and `attributes`. */
  constructor(box, { height, draw, onSelect, onKey }) {
    Object.assign(this, { box, height, draw, onSelect, onKey });
    this.canvas = html("div", { role: "presentation" });
    box.classList.add("rows");
    box.tabIndex = 0;
    box.append(this.canvas);
    box.addEventListener("scroll", () => this.#render());
    box.addEventListener("keydown", (event) => this.#press(event));
    new ResizeObserver(() => {
      if (box.contains(document.activeElement)) this.#reveal(); // as when details open below it on a small screen
      this.#render();
    }).observe(box);
  }

  get index() {
    return this.items.findIndex((item) => item.key === this.selected);
  }

  show(items = this.items) {
    this.items = items;
    this.box.hidden = !items.length;
    this.canvas.style.height = `${items.length * this.height}px`;
    this.#render();
  }

  /** Selects a row as the user would. */
  pick(index, event) {
    const item = this.items[index];
    if (!item) return;
    this.select(item.key);
    this.onSelect(item, event);
  }

  /** Marks a row, and scrolls to it if it was not marked before. */
  select(key) {
    const isNew = key !== this.selected;
    this.selected = key;
    if (isNew) this.#reveal();
    this.#render();
  }

  #reveal() {
    const top = this.index * this.height;
    if (top >= 0)
      this.box.scrollTop = Math.min(top, Math.max(this.box.scrollTop, top + this.height - this.box.clientHeight));
  }

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const { index } = this;
    const last = this.items.length - 1;
    const page = Math.floor(this.box.clientHeight / this.height);
    const moves = {
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      PageDown: index + page,
      PageUp: index - page,
      Home: 0,
      End: last,
    };
    if (event.key in moves) this.pick(Math.max(0, Math.min(last, moves[event.key])));
    else if (index < 0 || !this.onKey?.(event.key, this.items[index])) return;
    event.preventDefault();
  }

  // A row keeps its element while it is in view, so that a click survives an update between press and release.
  #render() {
    const first = Math.max(0, Math.floor(this.box.scrollTop / this.height) - SPARE_ROWS);
    const shown = this.items.slice(first, first + Math.ceil(this.box.clientHeight / this.height) + 2 * SPARE_ROWS);
    const keys = new Set(shown.map((item) => item.key));
    for (const [key, row] of this.#elements) {
      if (keys.has(key)) continue;
      row.remove();
      this.#elements.delete(key);
    }
    shown.forEach((item, offset) => {
      const row = this.#elements.get(item.key) ?? this.#create(item.key);
      const { cells, attributes } = this.draw(item);
      for (const [name, value] of Object.entries({ ...attributes, "aria-selected": item.key === this.selected })) {
        if (value == null) row.removeAttribute(name);
        else row.setAttribute(name, value);
      }
      fill(row, cells).style.top = `${(first + offset) * this.height}px`;
      if (this.canvas.children[offset] !== row) this.canvas.insertBefore(row, this.canvas.children[offset] ?? null);
    });
    const active = this.#elements.get(this.selected);
    if (active) this.box.setAttribute("aria-activedescendant", active.id);
    else this.box.removeAttribute("aria-activedescendant");
  }

  #create(key) {
    const row = html("div", {
      id: `${this.box.id}-${this.#made++}`,
      class: "row",
      role: this.box.getAttribute("role") === "tree" ? "treeitem" : "option",
      click: (event) =>
        this.pick(
          this.items.findIndex((item) => item.key === key),
          event,
        ),
    });
    row.style.height = `${this.height}px`;
    this.#elements.set(key, row);
    return row;
  }
}
