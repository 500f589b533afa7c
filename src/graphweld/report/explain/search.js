// The search box and the legend, which filter the graph and every table together. Then the opening view.

const everyBox = graph.map((_, index) => index);
const lower = (...texts) => texts.join("\n").toLowerCase();
const stepTexts = steps.map(step => lower(step.kernel, step.tier, step.property ?? "", step.verdict));

// What a search can find: each node of the file, and each box that stands for none.
const ofFile = new Set(nodes.flatMap(node => node.graph));
const findable = [
  ...nodes.map((node, index) => ({
    name: node.name, node: index, boxes: node.graph, steps: node.steps,
    text: lower(node.name, ...node.replaces, node.operator, node.story, stepTexts[node.steps[0]] ?? ""),
  })),
  ...everyBox.filter(index => !ofFile.has(index)).map(index => {
    const { name, operator, step, added_by: author } = graph[index];
    return { name, boxes: [index], steps: step === null ? [] : [step], text: lower(name, operator, author ?? "", stepTexts[step] ?? "") };
  }),
];
let matches = [], current = 0;

function filter() {
  wanted.words = byId("search").value.trim().toLowerCase();
  const found = findable.filter(item => item.text.includes(wanted.words) && isOf(fusionOf(steps[item.steps[0]])));
  const running = new Set(found.flatMap(item => item.steps));
  wanted.nodes = new Set(found.map(item => item.node));
  wanted.steps = new Set([...steps.keys()].filter(at => isOf(fusionOf(steps[at])) && (running.has(at) || holds(stepTexts[at]))));
  for (const table of Table.all) table.filter();
  const isFiltered = Boolean(wanted.words) || wanted.fusion !== null;
  matches = isFiltered ? found : [];
  view.mark("match", matches.flatMap(item => item.boxes));
  view.svg.classList.toggle("searching", isFiltered);
  byId("found").textContent = isFiltered && Table.all.every(table => !table.count) && !found.length ? "no match" : "";
  if (isFiltered && !matches.length) {
    choose([], []);
    Table.mark(null);
  }
  const typed = byId("search").value;
  const exact = [name => name === typed, name => name.toLowerCase() === wanted.words].map(is => matches.findIndex(item => is(item.name)));
  showMatch(exact.find(position => position >= 0) ?? 0);
}

function showMatch(position) {
  if (!matches.length) return;
  current = (position + matches.length) % matches.length;
  byId("found").textContent = `${current + 1} of ${matches.length}`;
  const { node, boxes, steps: [step] } = matches[current];
  if (node === undefined) {
    chooseBox(boxes[0]);
  } else {
    choose(boxes, nodeFacts(nodes[node]));
    if (stepTable.element.hidden || step === undefined) nodeTable.reveal(node);
    else stepTable.reveal(step);
  }
  view.frame(boxes.slice(0, 1));
}

for (const name of fusions) {
  const label = report.time_ms === null ? name : `${name} ${percent(shareOf.get(name))}`;
  append(byId("shares"), "span", { style: `${paint(name)};flex:${shareOf.get(name)}`, title: label });
  const button = append(byId("legend"), "button", { class: "swatch", style: paint(name), "aria-pressed": false }, label);
  button.addEventListener("click", () => {
    wanted.fusion = wanted.fusion === name ? null : name;
    for (const other of byId("legend").children) other.setAttribute("aria-pressed", other === button && wanted.fusion !== null);
    filter();
  });
}
byId("search").addEventListener("input", filter);
byId("search").addEventListener("keydown", event => event.key === "Enter" && showMatch(current + (event.shiftKey ? -1 : 1)));
byId("zoom-in").addEventListener("click", () => view.zoom(ZOOM_STEP));
byId("zoom-out").addEventListener("click", () => view.zoom(1 / ZOOM_STEP));
byId("fit").addEventListener("click", () => view.frame(everyBox));

// Open on the whole graph if it is small, and otherwise on the slowest step.
stepTable.show();
filter();
if (report.time_ms !== null) stepTable.head.lastElementChild.click();
stepTable.body.firstElementChild?.click();
const opening = [view.x, view.y, view.scale];
view.frame(everyBox);
if (view.scale < READABLE_SCALE) view.move(...opening);
