// Acts as a user of the page would, and writes what it saw into the enclosing page. NAMES are the model's nodes.

const all = selector => [...document.querySelectorAll(selector)];
const one = selector => document.querySelector(selector);
const texts = selector => all(selector).map(item => item.textContent);
const frame = element => element.getBoundingClientRect();
const canvas = one("#graph"), field = one("#search");
const type = text => { field.value = text; field.dispatchEvent(new Event("input")); };
const press = (target, key) => { target.focus(); document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true })); };
const rows = () => all("table:not([hidden]) tbody tr:not([hidden])");
const nameOf = row => row.cells[0].firstChild.textContent;
const tab = title => all("#tabs button").find(button => button.textContent.startsWith(title));
const detail = label => all("#details dt").find(term => term.textContent === label)?.nextSibling.textContent;
const onScreen = box => {
  const inner = frame(box), outer = frame(canvas);
  return inner.top >= outer.top && inner.bottom <= outer.bottom && inner.left >= outer.left && inner.right <= outer.right;
};
const seen = { width: innerWidth, errors };

function look() {
  seen.summary = texts("#summary dt");
  seen.slowest = nameOf(rows()[0]);
  seen.leading = texts("#details dt").slice(0, 3);
  seen.places = new Set(all(".node").map(box => box.getAttribute("transform"))).size;
  seen.clipped_names = rows().filter(row => row.cells[0].scrollWidth > row.cells[0].clientWidth).length;
  seen.name_width = rows()[0].cells[0].clientWidth;
  seen.overflows = document.documentElement.scrollWidth > innerWidth;
  const first = rows()[0], top = frame(first).top;
  seen.rows_moved = rows().filter(row => { row.click(); return frame(first).top !== top; }).length;
}

function search() {
  seen.stories = NAMES.map(name => { type(name); return detail("Node")?.startsWith(`${name} (`) && detail("Story"); });
  type("/K4_NODE");
  seen.merged_is_shown = onScreen(one(".node.chosen")) && rows().some(row => nameOf(row).endsWith("/q4_node"));
  type("is also a graph output");
  tab("Near misses").click();
  seen.reasons = rows().length;
  tab("Steps").click();
  type("nothing has this name");
  seen.miss = [one("#found").textContent, all("#details dd").length, tab("Steps").textContent];
  type("onerror");
  seen.markup = texts("#details dd");
  seen.command = one("#summary .command dd").textContent;
  seen.injected = all("img").length > 0 || "ran" in window;
  type("");
  const dense = all("#legend button").find(button => button.textContent.startsWith("dense "));
  dense.click();
  seen.legend = [rows().map(nameOf).sort(), tab("Steps").textContent, field.value];
  dense.click();
  seen.unfiltered = tab("Steps").textContent;
}

function move() {
  const box = one(".node");
  const change = act => { const before = frame(box); act(); return [before, frame(box)]; };
  const shift = (side, act) => Math.round(change(act).reduce((before, after) => after[side] - before[side]));
  const growth = act => change(act).reduce((before, after) => after.width / before.width);
  seen.dragged = shift("left", () => {
    for (const [name, clientX] of [["pointerdown", 50], ["pointermove", 90], ["pointerup", 90]]) {
      canvas.dispatchEvent(new PointerEvent(name, { clientX, bubbles: true }));
    }
  });
  seen.panned = [shift("left", () => press(canvas, "ArrowLeft")), shift("top", () => press(canvas, "ArrowDown"))];
  seen.zoomed = [growth(() => canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: -200 }))), growth(() => press(canvas, "+"))];
  one("#fit").click();
  seen.fits = all(".node").every(onScreen);
  seen.far_edges = all(".edge.far").length;
  seen.dashed = all("#graph path, #graph rect").filter(item => getComputedStyle(item).strokeDasharray !== "none").length;
}

function sort() {
  // The browser turns Enter on a focused button into a click, but not for an event that a script made.
  const heading = one("table:not([hidden]) th button");
  heading.focus();
  const focused = document.activeElement === heading;
  document.activeElement.click();
  const layers = rows().map(row => nameOf(row).match(/\/q(\d+)_node/)?.[1]).filter(Boolean).map(Number);
  seen.sorted = { focused, order: heading.parentNode.ariaSort, ascends: layers.length > 3 && layers.every((layer, at) => !at || layer > layers[at - 1]) };
  press(one("table:not([hidden]) tr[tabindex='0']"), "ArrowDown");
  seen.walked = rows().indexOf(one("tr.chosen"));
}

try {
  look();
  if (innerWidth > 1000) for (const act of [search, move, sort]) act();
} catch (error) {
  errors.push(error.stack);
}
parent.document.getElementById("seen").append(`${JSON.stringify(seen)}\n`);
