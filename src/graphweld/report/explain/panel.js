// Fills the page from the explanation: the summary, the legend, the tables and the details of what is chosen.

const report = JSON.parse(byId("data").textContent);
const { graph, steps, nodes, near_misses: misses } = report;
const fixed = (number, digits) => number === null ? "" : number.toFixed(digits);
const percent = (share, digits = 1) => share === null ? "" : `${(share * 100).toFixed(digits)}%`;
const READABLE_SCALE = 0.7;
const UNFUSED = "no fusion";

const drawnOfStep = steps.map(() => []);
graph.forEach((box, index) => drawnOfStep[box.step]?.push(index));
const nodeNamed = new Map(nodes.map(node => [node.name, node]));
const drawnFor = names => names.flatMap(name => nodeNamed.get(name)?.graph ?? []);
const missed = new Set(misses.flatMap(miss => drawnFor(miss.nodes)));

// Each fusion has a colour, and its subgraphs alternate between two shades of it.
const PALETTE = ["#2f6fed", "#e8590c", "#0c9f6e", "#9c36b5", "#d6336c", "#0b9bb5", "#b08900", "#5f3dc4", "#66a80f"];
const fusionOf = step => step && (step.property ?? UNFUSED);
const shareOf = new Map();
for (const step of steps) shareOf.set(fusionOf(step), (shareOf.get(fusionOf(step)) ?? 0) + (step.share ?? 1 / steps.length));
const fusions = [...shareOf.keys()].sort((a, b) => shareOf.get(b) - shareOf.get(a));
const colours = new Map(fusions.filter(name => name !== UNFUSED).map((name, at) => [name, PALETTE[at % PALETTE.length]]));
const colourOf = name => colours.get(name) ?? "#7d8799";
const paint = name => `--colour:${colourOf(name)}`;

function styleOf(index) {
  const { operator, step, subgraph } = graph[index];
  const classes = missed.has(index) ? ["missed"] : [];
  if (step === null) return { style: paint(null), classes: [...classes, ["input", "output"].includes(operator) ? "port" : "free"] };
  return { style: `--colour:color-mix(in srgb, ${colourOf(steps[step].property)} ${subgraph % 2 ? 72 : 100}%, black)`, classes };
}

const view = new GraphView(byId("graph"), graph, styleOf, index => chooseBox(index));

function listFacts(list, facts) {
  list.replaceChildren();
  for (const [label, text, kind = ""] of facts.filter(([, text]) => text)) {
    const pair = append(list, "div", { class: kind });
    append(pair, "dt", {}, label);
    append(pair, "dd", {}, text);
  }
}

function choose(boxes, facts) {
  view.mark("chosen", boxes);
  listFacts(byId("details"), facts);
  byId("details").scrollTop = 0;
}

function chooseAndFrame(boxes, facts) {
  choose(boxes, facts);
  view.frame(boxes, READABLE_SCALE);
}

const timeOf = ({ time_ms: time, quartiles_ms: range, share }) => time === null ? "" :
  `${fixed(time, 3)} ms, ${percent(share)} of the run${range ? ` (quartiles ${fixed(range[0], 3)} to ${fixed(range[1], 3)})` : ""}`;

const leadingFacts = step => step ? [
  ["Kernel", `${step.kernel}, on the ${step.tier} tier${step.property ? `, grouped by ${step.property}` : ""}`],
  ["Time", timeOf(step)],
  ["Why", step.verdict],
  ["Error", step.quantization_error === null ? "" : `${step.quantization_error.toExponential(2)} from quantizing`],
] : [];

function stepFacts(step) {
  const near = new Set(step.nodes.flatMap(name => nodeNamed.get(name)?.near_misses ?? []));
  const reasons = [...near].slice(0, 20).map(at => ["Not fused", `${misses[at].reason} (${misses[at].property})`]);
  return [...leadingFacts(step), ["Shapes", step.shapes], ...reasons, ["Nodes", step.nodes.join(", ")]];
}

const nodeFacts = node => [
  ...leadingFacts(steps[node.steps[0]]),
  ["Node", `${node.name} (${node.operator})`],
  ["Story", node.story],
  ["Replaces", node.replaces.join(", ")],
];

function chooseBox(index) {
  const { name, operator, shape, step, merged, added_by: author } = graph[index];
  const node = nodeNamed.get(name)?.graph.includes(index) ? nodeNamed.get(name) : null;
  choose(drawnOfStep[step] ?? [index], [
    ...leadingFacts(steps[step]), ["Node", `${name} (${operator}) ${shape}`], ["Story", node?.story], ["Added by", author],
    ["Also for", merged.join(", ")],
  ]);
  if (step === null) Table.mark(null);
  else stepTable.reveal(step);
}

// What the search box and the legend ask for. search.js keeps it up to date.
const wanted = { words: "", fusion: null, steps: new Set(), nodes: new Set() };
const holds = (...texts) => texts.join("\n").toLowerCase().includes(wanted.words);
const isOf = fusion => wanted.fusion === null || fusion === wanted.fusion;

const largestShare = steps.reduce((most, step) => Math.max(most, step.share ?? 0), 1e-9);
const abridged = names => names.slice(0, 6).join(" + ") + (names.length > 6 ? ` + ${names.length - 6} more` : "");
const stepTable = new Table("Steps", steps, [
  {
    title: "Step", value: step => step.name, under: step => ({ operators: abridged(step.operators), narrow: step.kernel }),
    kind: "name", classes: () => "swatch", style: step => paint(step.property),
  },
  {
    title: "Kernel", value: step => `${step.tier} ${step.kernel}`, text: step => step.kernel, under: step => ({ tier: step.tier }),
    width: 150, kind: "wide", classes: step => ["host", "reference"].includes(step.tier) ? "slow" : "",
  },
  {
    title: "Of limit", value: step => step.utilization, text: step => percent(step.utilization, 0),
    under: step => ({ limit: step.limit ?? "" }), width: 80, kind: "number medium",
  },
  { title: "ms", value: step => step.time_ms, text: step => fixed(step.time_ms, 3), width: 62, kind: "number" },
  {
    title: "Share", value: step => step.share, text: step => percent(step.share), width: 70, kind: "number bar",
    style: step => `${paint(step.property)};--length:${100 * step.share / largestShare}%`,
  },
], { passes: (_, index) => wanted.steps.has(index), open: (step, index) => chooseAndFrame(drawnOfStep[index], stepFacts(step)) });

const nodeTable = new Table("Nodes", nodes, [
  { title: "Node of the file", value: node => node.name, under: node => ({ operator: node.operator }), kind: "name" },
  { title: "What became of it", value: node => node.story, kind: "prose" },
], { passes: (_, index) => wanted.nodes.has(index), open: node => chooseAndFrame(node.graph, nodeFacts(node)) });

new Table("Near misses", misses, [
  { title: "Nodes", value: miss => miss.nodes.join(", "), under: miss => ({ property: miss.property }), kind: "name" },
  { title: "Not fused because", value: miss => miss.reason, kind: "prose" },
], {
  passes: miss => isOf(miss.property) && holds(miss.property, miss.reason, ...miss.nodes),
  open: miss => chooseAndFrame(drawnFor(miss.nodes), [["Not fused", `${miss.reason} (${miss.property})`], ["Nodes", miss.nodes.join(", ")]]),
});

new Table("Properties", report.properties, [
  { title: "Property", value: item => item.name, under: item => ({ note: item.note }), kind: "name", classes: () => "swatch", style: item => paint(item.name) },
  { title: "Matches", value: item => item.taken.length, width: 80, kind: "number" },
  { title: "Misses", value: item => item.near_misses, width: 72, kind: "number" },
  { title: "Share", value: item => item.share, text: item => percent(item.share), width: 70, kind: "number" },
], {
  passes: item => isOf(item.name) && holds(item.name, item.note, ...item.taken.flat()),
  open: item => chooseAndFrame(drawnFor(item.taken.flat()), [["Property", item.name], ["Took", item.taken.map(names => names.join(", ")).join("; ")]]),
});

if (report.quantization.length) {
  const layerShare = layer => steps[layer.step]?.share ?? null;
  new Table("Quantization", report.quantization, [
    { title: "Layer", value: layer => layer.node, under: layer => ({ precision: `${layer.precision} ${layer.reason}` }), kind: "name" },
    { title: "Error", value: layer => layer.error, text: layer => layer.error?.toExponential(2), width: 76, kind: "number" },
    { title: "Share", value: layerShare, text: layer => percent(layerShare(layer)), width: 70, kind: "number" },
  ], {
    passes: layer => isOf(fusionOf(steps[layer.step])) && holds(layer.node, layer.precision, layer.reason),
    open: layer => chooseAndFrame(drawnOfStep[layer.step] ?? [], [...leadingFacts(steps[layer.step]), ["Layer", layer.node], ["In float32", layer.reason]]),
  });
}

const gainOf = advice => advice.gain === null ? "" : `${fixed(advice.gain, 2)}×`;
const errorOf = advice => advice.relative_error?.toExponential(1) ?? "";
if (report.advice) {
  new Table("Advice", report.advice, [
    { title: "Option", value: advice => advice.title, under: advice => ({ outcome: advice.outcome }), kind: "name" },
    { title: "Gain", value: advice => advice.gain, text: gainOf, width: 70, kind: "number" },
    { title: "Error", value: advice => advice.relative_error, text: errorOf, width: 76, kind: "number" },
  ], {
    passes: advice => holds(advice.title, advice.command, advice.note),
    open: advice => choose([], [["Command", advice.command, "command"], ["Gain", gainOf(advice)], ["Error", errorOf(advice)], ["Note", advice.note]]),
  });
}

const best = report.advice?.find(advice => advice.outcome === "faster");
listFacts(byId("summary"), [
  ...report.summary,
  ...report.warnings.map(warning => ["Warning", warning, "warning"]),
  ...best ? [["Advice", `${best.title}: ${gainOf(best)}, error ${errorOf(best)}`], ["Run", best.command, "command"]] : [],
]);
document.title = `${report.model} · graphweld`;
byId("model").textContent = report.model;
byId("facts").textContent = [
  `${report.threads} thread${report.threads === 1 ? "" : "s"}`,
  ...Object.entries(report.peaks).map(([name, peak]) => `${name} peak ${fixed(peak, 0)} ${name.includes("f") ? "GFLOP" : "GOP"}/s`),
  ...Object.entries(report.shapes).map(([name, shape]) => `${name} ${shape.join("×")}`),
].join(" · ");
