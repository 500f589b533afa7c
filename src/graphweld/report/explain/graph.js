// Draws the graph, and moves and zooms it. Names come from the model, so they are only ever set as text.

const ZOOM_STEP = 1.4, PAN_STEP = 80;
const byId = id => document.getElementById(id);

function append(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

class GraphView {
  constructor(svg, nodes, styleOf, onChoose) {
    this.svg = svg;
    this.view = svg.firstElementChild;
    const { points, edges } = layOut(nodes);
    this.points = points;
    for (const { from, to, path, far } of edges) {
      const welded = nodes[to].subgraph !== null && nodes[from].subgraph === nodes[to].subgraph;
      const kind = far ? "edge far" : welded ? "edge weld" : "edge";
      append(this.view, "path", { class: kind, style: styleOf(to).style, d: GraphView.curve(path, far) });
    }
    this.boxes = nodes.map((node, index) => this.drawNode(node, points[index], styleOf(index)));
    this.boxes.forEach((box, index) => box.addEventListener("click", () => this.dragged || onChoose(index)));
    this.listen();
    this.move(0, 0, 1);
  }

  static curve(path, far) {
    const half = BOX.height / 2;
    return path.slice(1).map((to, at) => {
      const from = path[at], top = from.y + half, bottom = to.y - half;
      const bend = far ? 4 * BOX.pitch : (bottom - top) / 2, swing = far ? 2 * BOX.width : 0;
      const start = `${at ? "L" : "M"}${from.x} ${top}`;
      return `${start}C${from.x + swing} ${top + bend} ${to.x + swing} ${bottom - bend} ${to.x} ${bottom}`;
    }).join("");
  }

  drawNode(node, { x, y }, { style, classes }) {
    const { width, height } = BOX;
    const shorten = (text, most) => text.length > most ? `…${text.slice(1 - most)}` : text;
    const transform = `translate(${x - width / 2} ${y - height / 2})`;
    const box = append(this.view, "g", { class: ["node", ...classes].join(" "), style, transform });
    append(box, "title", {}, [node.name, ...node.merged].join("\n"));
    append(box, "rect", { width, height, rx: 6 });
    append(box, "text", { x: 8, y: 16 }, shorten(node.operator, 21));
    if (node.operator.length * 1.3 + node.shape.length < 26) {
      append(box, "text", { x: width - 8, y: 16, class: "minor", "text-anchor": "end" }, node.shape);
    }
    append(box, "text", { x: 8, y: 30, class: "minor" }, shorten(node.name, 26));
    if (classes.includes("missed")) append(box, "circle", { cx: width - 2, cy: 2, r: 5 });
    return box;
  }

  listen() {
    this.svg.addEventListener("wheel", event => {
      event.preventDefault();
      const frame = this.svg.getBoundingClientRect();
      const distance = event.deltaMode ? event.deltaY * 30 : event.deltaY;
      this.zoom(Math.exp(-distance / 500), event.clientX - frame.left, event.clientY - frame.top);
    }, { passive: false });
    this.svg.addEventListener("keydown", event => event.ctrlKey || event.metaKey || event.altKey || this.press(event));
    let grip = null;
    this.svg.addEventListener("pointerdown", event => {
      grip = { x: event.clientX - this.x, y: event.clientY - this.y };
      this.dragged = false;
    });
    addEventListener("pointermove", event => {
      if (!grip) return;
      const x = event.clientX - grip.x, y = event.clientY - grip.y;
      this.dragged ||= Math.hypot(x - this.x, y - this.y) > 3;
      if (this.dragged) this.move(x, y, this.scale);
    });
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => { grip = null; });
  }

  press(event) {
    const pan = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    const zoom = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[event.key];
    const distance = event.shiftKey ? 5 * PAN_STEP : PAN_STEP;
    if (pan) this.move(this.x + pan[0] * distance, this.y + pan[1] * distance, this.scale);
    if (zoom) this.zoom(zoom);
    if (pan || zoom) event.preventDefault();
  }

  move(x, y, scale) {
    Object.assign(this, { x, y, scale });
    this.view.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.svg.classList.toggle("distant", scale < 0.3);
  }

  zoom(factor, x = this.svg.clientWidth / 2, y = this.svg.clientHeight / 2) {
    const scale = Math.min(Math.max(this.scale * factor, 0.001), 4), change = scale / this.scale;
    this.move(x - (x - this.x) * change, y - (y - this.y) * change, scale);
  }

  // Shows these nodes whole, unless that needs a scale below `smallest`. Then it centres on the first.
  frame(indices, smallest = 0) {
    const points = indices.map(index => this.points[index]);
    if (!points.length) return;
    const range = axis => [Math.min, Math.max].map(pick => points.map(point => point[axis]).reduce((a, b) => pick(a, b)));
    const [left, right] = range("x"), [top, bottom] = range("y");
    const { clientWidth: width, clientHeight: height } = this.svg;
    const fitting = Math.min(width / (right - left + 2 * BOX.width), height / (bottom - top + 3 * BOX.pitch), 1);
    const scale = Math.max(fitting, smallest);
    const centre = fitting < smallest ? points[0] : { x: (left + right) / 2, y: (top + bottom) / 2 };
    const y = Math.min(height / 2 - centre.y * scale, BOX.pitch); // no empty space above the first layer
    this.move(width / 2 - centre.x * scale, y, scale);
  }

  mark(name, indices) {
    const marked = new Set(indices);
    this.boxes.forEach((box, index) => box.classList.toggle(name, marked.has(index)));
  }
}
