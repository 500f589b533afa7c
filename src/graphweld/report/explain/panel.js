// Fills the page from the explanation: the legend, the tables, the details of what is chosen, and the search.

const byId = id => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const { graph: nodes, steps } = report;
const everyNode = nodes.map((_, index) => index);
const fixed = (number, digits) => number === null ? "" : number.toFixed(digits);
const percent = share => share === null ? "" : `${(share * 100).toFixed(1)}%`;
const READABLE_SCALE = 0.7;

const nodeNamed = new Map();
const nodesOfStep = steps.map(() => []);
nodes.forEach((node, index) => {
  for (const name of [node.name, ...node.merged]) if (node.step !== null || !nodeNamed.has(name)) nodeNamed.set(name, index);
  nodesOfStep[node.step]?.push(index);
});
const nodesNamed = names => names.map(name => nodeNamed.get(name)).filter(index => index !== undefined);
const missesAt = nodes.map(() => []);
for (const miss of report.near_misses) for (const index of nodesNamed(miss.nodes)) missesAt[index].push(miss);

// Each property has a colour, and its subgraphs alternate between two shades of it.
const PALETTE = ["#2f6fed", "#e8590c", "#0c9f6e", "#9c36b5", "#d6336c", "#0b9bb5", "#b08900", "#5f3dc4", "#66a80f"];
const ownerOf = step => step.property ?? "no property";
const shareOf = new Map();
for (const step of steps) shareOf.set(ownerOf(step), (shareOf.get(ownerOf(step)) ?? 0) + (step.share ?? 1 / steps.length));
const owners = [...shareOf.keys()].sort((a, b) => shareOf.get(b) - shareOf.get(a));
const colours = new Map(owners.filter(name => name !== "no property").map((name, at) => [name, PALETTE[at % PALETTE.length]]));
const colourOf = name => colours.get(name) ?? "#7d8799";
const paint = name => `--colour:${colourOf(name)}`;

function styleOf(index) {
  const { operator, step, subgraph } = nodes[index];
  const classes = missesAt[index].length ? ["missed"] : [];
  if (step === null) return { style: paint(null), classes: [...classes, ["input", "output"].includes(operator) ? "port" : "free"] };
  return { style: `--colour:color-mix(in srgb, ${colourOf(steps[step].property)} ${subgraph % 2 ? 72 : 100}%, black)`, classes };
}

const view = new GraphView(byId("graph"), nodes, styleOf, index => chooseNode(index));

function choose(indices, facts, row) {
  view.mark("chosen", indices);
  byId("details").replaceChildren();
  for (const [label, text] of facts.filter(([, text]) => text)) {
    append(byId("details"), "dt", {}, label);
    append(byId("details"), "dd", {}, text);
  }
  document.querySelector("tr.chosen")?.classList.remove("chosen");
  row?.classList.add("chosen");
  row?.scrollIntoView({ block: "nearest" });
}

const missFacts = indices => [...new Set(indices.flatMap(index => missesAt[index]))]
  .slice(0, 20).map(miss => ["Not fused", `${miss.reason} (${miss.property})`]);

const stepFacts = step => [
  ["Step", step.nodes.join(", ")],
  ["Kernel", `${step.kernel}, on the ${step.tier} tier${step.property ? `, grouped by ${step.property}` : ""}`],
  ["Time", step.time_ms === null ? "" : `${fixed(step.time_ms, 3)} ms, ${percent(step.share)} of the run`],
  ["Why", step.verdict],
  ["Quantization error", step.quantization_error?.toExponential(2)],
];

function chooseNode(index) {
  const { name, operator, shape, step, merged } = nodes[index];
  const facts = [["Node", `${name} (${operator}) ${shape}`], ["Merged into it", merged.join(", ")]];
  if (step !== null) facts.push(...stepFacts(steps[step]));
  else if (!["input", "output"].includes(operator)) facts.push(["Step", "none: a view, or worked out when the plan is made"]);
  choose(nodesOfStep[step] ?? [index], [...facts, ...missFacts([index])], stepRows[step]);
}

// A column has a title and a `value` to sort by. It may have `text` to show instead, a line `under` that,
// a width, classes and a style.
const tabs = [];
const searchable = [];
function addTable(title, items, columns, nodesOf, factsOf) {
  const table = append(byId("tables"), "table"), head = append(append(table, "thead"), "tr"), body = append(table, "tbody");
  const rows = items.map((item, index) => {
    const row = append(body, "tr", { tabindex: 0 });
    for (const { value, text = value, under, kind = () => "", style = () => "" } of columns) {
      const shown = text(item) ?? "";
      const cell = append(row, "td", { class: kind(item), style: style(item), title: shown }, shown);
      if (under) append(cell, "small", { title: under(item) }, under(item));
    }
    const open = () => {
      choose(nodesOf(item, index), factsOf(item, index), row);
      view.frame(nodesOf(item, index), READABLE_SCALE);
    };
    row.addEventListener("click", open);
    row.addEventListener("keydown", event => event.key === "Enter" && open());
    searchable.push([row, [...[...row.cells].map(cell => cell.textContent), ...item.nodes ?? []].join("\n").toLowerCase()]);
    return row;
  });
  for (const { title, value, width, kind } of columns) {
    const numeric = items.length > 0 && kind?.(items[0]).includes("number");
    const cell = append(head, "th", { class: numeric ? "number" : "", style: width ? `width:${width}px` : "" }, title);
    cell.addEventListener("click", () => {
      const descending = cell.ariaSort ? cell.ariaSort === "ascending" : numeric;
      for (const other of head.cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
      const keys = items.map(item => value(item) ?? (numeric ? -1 : ""));
      const order = [...keys.keys()].sort((a, b) => (numeric ? keys[a] - keys[b] : keys[a].localeCompare(keys[b])) * (descending ? -1 : 1));
      for (const index of order) body.append(rows[index]);
    });
  }
  const button = append(byId("tabs"), "button", {}, `${title} (${items.length})`);
  tabs.push({ button, table });
  button.addEventListener("click", () => {
    for (const tab of tabs) tab.table.hidden = !tab.button.classList.toggle("chosen", tab.button === button);
  });
  return rows;
}

const number = () => "number";
const prose = () => "prose";
const largestShare = steps.reduce((most, step) => Math.max(most, step.share ?? 0), 1e-9);
const stepRows = addTable("Steps", steps, [
  {
    title: "Step", value: step => step.nodes[0], text: step => step.operators.join(" + "), under: step => step.nodes[0],
    kind: () => "swatch", style: step => paint(step.property),
  },
  {
    title: "Kernel", value: step => `${step.tier} ${step.kernel}`, text: step => step.kernel, under: step => step.tier,
    width: 160, kind: step => ["host", "reference"].includes(step.tier) ? "slow" : "",
  },
  { title: "GFLOP/s", value: step => step.gflops, text: step => fixed(step.gflops, 0), width: 76, kind: number },
  { title: "ms", value: step => step.time_ms, text: step => fixed(step.time_ms, 3), width: 64, kind: number },
  {
    title: "Share", value: step => step.share, text: step => percent(step.share), width: 76, kind: () => "number bar",
    style: step => `${paint(step.property)};--length:${100 * step.share / largestShare}%`,
  },
], (_, index) => nodesOfStep[index], (step, index) => [...stepFacts(step), ...missFacts(nodesOfStep[index])]);

addTable("Properties", report.properties, [
  { title: "Property", value: item => item.name, kind: () => "swatch", style: item => paint(item.name) },
  { title: "Note", value: item => item.note },
  { title: "Matches", value: item => item.taken.length, width: 84, kind: number },
  { title: "Near misses", value: item => item.near_misses, width: 104, kind: number },
  { title: "Share", value: item => item.share, text: item => percent(item.share), width: 76, kind: number },
], item => nodesNamed(item.taken.flat()), item => [["Property", item.name], ["Took", item.taken.map(names => names.join(", ")).join("; ")]]);

addTable("Near misses", report.near_misses, [
  { title: "Property", value: miss => miss.property, width: 150 },
  { title: "Nodes", value: miss => miss.nodes.join(", "), width: 190 },
  { title: "Not fused because", value: miss => miss.reason, kind: prose },
], miss => nodesNamed(miss.nodes), miss => [["Nodes", miss.nodes.join(", ")], ["Not fused", miss.reason]]);

if (report.quantization.length) {
  addTable("Quantization", report.quantization, [
    { title: "Layer", value: layer => layer.node },
    { title: "Precision", value: layer => layer.precision, width: 84 },
    { title: "Error", value: layer => layer.error, text: layer => layer.error?.toExponential(2), width: 84, kind: number },
    { title: "Reason", value: layer => layer.reason, kind: prose },
  ], layer => nodesNamed([layer.node]), layer => [["Layer", layer.node], ["Left in float32", layer.reason]]);
}

const haystacks = nodes.map(({ name, merged, operator, step }) => {
  const { property, kernel, tier } = steps[step] ?? {};
  return [name, ...merged, operator, ...step === null ? [] : [property ?? "no property", kernel, tier]].join("\n").toLowerCase();
});
let matches = [], current = 0;

function search() {
  const words = byId("search").value.trim().toLowerCase();
  matches = words ? everyNode.filter(index => haystacks[index].includes(words)) : [];
  view.mark("match", matches);
  view.svg.classList.toggle("searching", Boolean(words));
  for (const [row, text] of searchable) row.hidden = !text.includes(words);
  for (const index of matches) if (nodes[index].step !== null) stepRows[nodes[index].step].hidden = false;
  byId("found").textContent = words ? "no match" : "";
  showMatch(Math.max(0, matches.findIndex(index => nodes[index].name.toLowerCase() === words)));
}

function showMatch(position) {
  if (!matches.length) return;
  current = (position + matches.length) % matches.length;
  byId("found").textContent = `${current + 1} of ${matches.length}`;
  chooseNode(matches[current]);
  view.frame([matches[current]]);
}

byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", event => event.key === "Enter" && showMatch(current + (event.shiftKey ? -1 : 1)));
byId("zoom-in").addEventListener("click", () => view.zoom(1.4));
byId("zoom-out").addEventListener("click", () => view.zoom(1 / 1.4));
byId("fit").addEventListener("click", () => view.frame(everyNode));

for (const name of owners) {
  const label = report.time_ms === null ? name : `${name} ${percent(shareOf.get(name))}`;
  append(byId("shares"), "span", { style: `${paint(name)};flex:${shareOf.get(name)}`, title: label });
  append(byId("legend"), "button", { class: "swatch", style: paint(name) }, label).addEventListener("click", () => {
    byId("search").value = byId("search").value === name ? "" : name;
    search();
  });
}
document.title = `${report.model} · graphweld`;
byId("model").textContent = report.model;
byId("facts").textContent = [
  report.time_ms === null ? "not timed" : `${fixed(report.time_ms, 2)} ms`,
  `${report.threads} thread${report.threads === 1 ? "" : "s"}`,
  ...report.peak_gflops ? [`peak ${fixed(report.peak_gflops, 0)} GFLOP/s`] : [],
  ...Object.entries(report.shapes).map(([name, shape]) => `${name} ${shape.join("×")}`),
].join(" · ");

// Open on the whole graph if it is small, and otherwise on the slowest step.
tabs[0].button.click();
if (report.time_ms !== null) tabs[0].table.querySelector("th:last-child").click();
tabs[0].table.querySelector("tbody tr")?.click();
const opening = [view.x, view.y, view.scale];
view.frame(everyNode);
if (view.scale < READABLE_SCALE) view.move(...opening);
