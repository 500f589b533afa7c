// A tab with a table that can be sorted and filtered, by pointer or by keyboard.

class Table {
  static all = [];

  // A column has a title and a `value` to sort by. It may have `text` to show instead, a line `under` that, a width,
  // classes for the whole column (`kind`), and `classes` and a `style` for each cell.
  // `passes(item, index)` is the filter, and `open(item, index)` shows an item.
  constructor(title, items, columns, { passes, open }) {
    Object.assign(this, { title, items, passes });
    this.element = append(byId("tables"), "table", { hidden: "" });
    this.head = append(append(this.element, "thead"), "tr");
    this.body = append(this.element, "tbody");
    this.rows = items.map((item, index) => this.addRow(item, columns, () => open(item, index)));
    for (const column of columns) this.addHeading(column);
    this.button = append(byId("tabs"), "button");
    this.button.addEventListener("click", () => this.show());
    this.body.addEventListener("keydown", event => this.step(event));
    Table.all.push(this);
  }

  addRow(item, columns, open) {
    const row = append(this.body, "tr", { tabindex: -1 });
    for (const { value, text = value, under, kind = "", classes, style } of columns) {
      const cell = append(row, "td", { class: `${kind} ${classes?.(item) ?? ""}` }, text(item) ?? "");
      if (style) cell.setAttribute("style", style(item));
      for (const [name, line] of Object.entries(under?.(item) ?? {})) append(cell, "small", { class: name }, line);
    }
    row.addEventListener("click", () => {
      Table.mark(row);
      open();
    });
    return row;
  }

  addHeading({ title, value, width, kind = "" }) {
    const cell = append(this.head, "th", { class: kind, style: width ? `width:${width}px` : "" });
    append(cell, "button", {}, title);
    const numeric = kind.includes("number");
    cell.addEventListener("click", () => {
      const descending = cell.ariaSort ? cell.ariaSort === "ascending" : numeric;
      for (const other of this.head.cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
      const keys = this.items.map(item => value(item) ?? (numeric ? -1 : ""));
      const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
      const order = [...keys.keys()].sort((a, b) => compare(keys[a], keys[b]) * (descending ? -1 : 1));
      for (const index of order) this.body.append(this.rows[index]);
      this.offerFirstRow();
    });
  }

  show() {
    for (const table of Table.all) {
      table.element.hidden = table !== this;
      table.button.setAttribute("aria-pressed", table === this);
    }
    byId("tables").scrollTop = 0;
  }

  filter() {
    this.rows.forEach((row, index) => { row.hidden = !this.passes(this.items[index], index); });
    this.count = this.rows.filter(row => !row.hidden).length;
    const total = this.count < this.items.length ? `/${this.items.length}` : "";
    this.button.textContent = `${this.title} (${this.count}${total})`;
    this.offerFirstRow();
  }

  // Tab stops at one row, and the arrows go on from there.
  offerFirstRow() {
    this.body.querySelector("tr[tabindex='0']")?.setAttribute("tabindex", -1);
    this.body.querySelector("tr:not([hidden])")?.setAttribute("tabindex", 0);
  }

  step(event) {
    const side = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
    if (!side && event.key !== "Enter") return;
    event.preventDefault();
    let row = side ? event.target[side] : event.target;
    while (row?.hidden) row = row[side];
    row?.focus();
    row?.click();
  }

  // Scrolls the tables alone, so that the page stays where it is.
  reveal(index) {
    const row = this.rows[index], pane = byId("tables");
    Table.mark(row);
    if (this.element.hidden || row.hidden) return;
    const box = row.getBoundingClientRect(), frame = pane.getBoundingClientRect();
    pane.scrollTop += Math.min(box.top - frame.top - this.head.offsetHeight, Math.max(box.bottom - frame.bottom, 0));
  }

  static mark(row) {
    document.querySelector("tr.chosen")?.classList.remove("chosen");
    row?.classList.add("chosen");
  }
}
