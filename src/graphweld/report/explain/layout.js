// Lays a graph out in layers, top to bottom. Every node must come after those that it reads.

const BOX = { width: 168, height: 38, gap: 18, pitch: 58 };
// An edge across more layers than this, such as a mask that feeds every block, gets no lane of its own.
const LONGEST_LANE = 24;
const SWEEPS = 8;

function layOut(nodes) {
  const depths = assignLayers(nodes);
  const layers = [];
  const addPoint = (depth, width) => {
    const point = { x: 0, y: depth * BOX.pitch, width, above: [], below: [] };
    (layers[depth] ??= []).push(point);
    return point;
  };
  const points = depths.map(depth => addPoint(depth, BOX.width));
  const edges = nodes.flatMap((node, to) => node.reads.map(from => {
    const far = depths[to] - depths[from] > LONGEST_LANE;
    const path = [points[from]];
    for (let depth = depths[from] + 1; !far && depth < depths[to]; depth++) path.push(addPoint(depth, 0));
    path.push(points[to]);
    for (let at = 1; !far && at < path.length; at++) {
      path[at].above.push(path[at - 1]);
      path[at - 1].below.push(path[at]);
    }
    return { from, to, path, far };
  }));
  const filled = layers.filter(Boolean);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const layer of filled) place(layer, "above");
    for (const layer of [...filled].reverse()) place(layer, "below");
  }
  for (const layer of filled) place(layer, "above");
  return { points, edges };
}

// As early as possible, and then each node moves down to just above its first reader.
function assignLayers(nodes) {
  const depths = [];
  for (const node of nodes) depths.push(node.reads.reduce((deepest, from) => Math.max(deepest, depths[from] + 1), 0));
  const latest = nodes.map(() => Infinity);
  for (let index = nodes.length - 1; index >= 0; index--) {
    if (latest[index] < Infinity) depths[index] = latest[index];
    for (const from of nodes[index].reads) latest[from] = Math.min(latest[from], depths[index] - 1);
  }
  return depths;
}

// Moves each point towards its neighbours on one side. Points that would overlap move as a block, to their mean.
function place(layer, side) {
  for (const point of layer) {
    const boxes = point[side].filter(other => other.width);
    const guides = point.width && boxes.length ? boxes : point[side];
    if (guides.length) point.x = guides.reduce((sum, other) => sum + other.x, 0) / guides.length;
  }
  layer.sort((left, right) => left.x - right.x);
  const blocks = [];
  let offset = 0;
  layer.forEach((point, at) => {
    if (at) offset += (layer[at - 1].width + point.width) / 2 + BOX.gap;
    point.offset = offset;
    const weight = point.width ? 1000 : 1; // lanes give way, so that chains of boxes stay straight
    let block = { start: at, end: at + 1, weight, sum: (point.x - offset) * weight };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).weight > block.sum / block.weight) {
      const last = blocks.pop();
      block = { start: last.start, end: block.end, weight: last.weight + block.weight, sum: last.sum + block.sum };
    }
    blocks.push(block);
  });
  for (const { start, end, weight, sum } of blocks) {
    for (const point of layer.slice(start, end)) point.x = sum / weight + point.offset;
  }
}
