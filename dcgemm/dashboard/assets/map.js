// The output's blocks: the hue is the worker, and the fill is how much of K has been summed.

const [WAITING, COMPUTING, PARTLY_STORED, STORED, RESUMED] = [0, 1, 2, 3, 4];
const STATES = ["waiting", "computing", "partly stored", "stored", "from an earlier run"];

// Hues that stand apart, the streams' own last; then the same again, lighter and darker.
const HUES = [295, 200, 355, 120, 35, 245, 160, 80];
function workerColour(number) {
  const lightness = [0.62, 0.76, 0.48][Math.floor((number - 1) / HUES.length) % 3];
  return `oklch(${lightness} 0.13 ${HUES[(number - 1) % HUES.length]})`;
}

// Each matrix of a batch is a panel. Returns the arrangement that gives the largest cells.
function arrange(panels, rows, columns, width, height) {
  const gap = panels > 1 && rows * columns > 1 ? 0.4 : 0;
  const options = Array.from({ length: panels }, (_, index) => {
    const across = index + 1;
    const wide = across * (columns + gap) - gap;
    const high = Math.ceil(panels / across) * (rows + gap) - gap;
    return { across, gap, wide, high, size: Math.min(width / wide, height / high) };
  });
  return options.reduce((best, option) => (option.size > best.size ? option : best));
}

function cellBoxes(edges, width, height) {
  const lengths = edges.map((along) => along.length - 1);
  const cells = lengths.reduce((a, b) => a * b);
  // A single row or column would be a hairline, so it wraps as a batch does.
  const [rows, columns] = lengths.length > 1 && Math.min(...lengths.slice(-2)) > 1 ? lengths.slice(-2) : [1, 1];
  const { across, gap, wide, high, size } = arrange(cells / rows / columns, rows, columns, width, height);
  const [w, h] = [Math.min(width / wide, 3 * size), Math.min(height / high, 3 * size)];
  return Array.from({ length: cells }, (_, cell) => {
    const panel = Math.floor(cell / (rows * columns));
    const x = (width - wide * w) / 2 + ((panel % across) * (columns + gap) + (cell % columns)) * w;
    const y = (Math.floor(panel / across) * (rows + gap) + (Math.floor(cell / columns) % rows)) * h;
    const [left, top] = [Math.round(x), Math.round(y)];
    const margin = size > 24 ? 2 : size > 6 ? 1 : 0;
    return [left, top, Math.round(x + w) - left - margin, Math.round(y + h) - top - margin];
  });
}

function describeCell(map, cell) {
  const slices = map.edges.map((along, axis) => {
    const stride = map.edges.slice(axis + 1).reduce((size, inner) => size * (inner.length - 1), 1);
    const at = Math.floor(cell / stride) % (along.length - 1);
    return `${along[at]}:${along[at + 1]}`;
  });
  const state = map.state[cell];
  const part = state === COMPUTING || state === PARTLY_STORED ? `, ${map.percent[cell]}%` : "";
  const worker = state !== WAITING && map.worker[cell] ? `, worker ${map.worker[cell]}` : "";
  return `[${slices.join(", ")}]\n${STATES[state]}${part}${worker}`;
}

function drawMap(canvas, map) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const [empty, resumed, boxes] = [themed("empty"), themed("resumed"), cellBoxes(map.edges, width, height)];

  boxes.forEach(([x, y, w, h], cell) => {
    const state = map.state[cell];
    const colour = map.worker[cell] && state !== RESUMED ? workerColour(map.worker[cell]) : resumed;
    const fill = (style, alpha, share) => {
      Object.assign(pen, { fillStyle: style, globalAlpha: alpha });
      pen.fillRect(x, y + h * (1 - share), w, h * share);
    };
    fill(empty, 1, 1);
    if (state === COMPUTING) fill(colour, 0.22, 1);
    if (state !== WAITING) fill(colour, state === COMPUTING ? 0.45 : 1, map.percent[cell] / 100);
  });

  showTips(canvas, (px, py) => {
    const cell = boxes.findIndex(([x, y, w, h]) => px >= x && px <= x + w && py >= y && py <= y + h);
    return cell < 0 ? null : describeCell(map, cell);
  });
}

function mapLegend(map) {
  const colour = workerColour(map.worker.find(Boolean) ?? 1);
  const tint = (share) => `color-mix(in srgb, ${colour} ${share}%, var(--empty))`;
  const halves = (top, bottom) => `linear-gradient(${top} 50%, ${bottom} 50%)`;
  const looks = [tint(0), halves(tint(22), tint(57)), halves(tint(0), colour), colour, "var(--resumed)"];
  const shown = (state) => (state !== PARTLY_STORED && state !== RESUMED) || map.state.includes(state);
  return STATES.flatMap((name, state) => (shown(state) ? element("span", "", swatch(looks[state]), name) : []));
}
