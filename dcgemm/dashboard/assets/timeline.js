// One lane for each stream, each on its own scale.

const STREAMS = ["pad", "product", "combine"];
const TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200];
const [LABELS, AXIS, LANE_GAP] = [96, 22, 12];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

function drawTimeline(svg, { step, lanes }, elapsed) {
  const names = [...new Set([...(lanes.pad ? STREAMS : []), ...Object.keys(lanes)])];
  svg.style.height = `${Math.min(305, 140 * names.length + AXIS)}px`;
  const { width, height } = svg.getBoundingClientRect();
  const seconds = Math.max(elapsed, step);
  const x = (time) => LABELS + (Math.min(time, seconds) / seconds) * (width - LABELS);
  const pitch = (height - AXIS) / names.length;

  const tick = TICKS.find((each) => x(each) - LABELS > 80) ?? 86400 * Math.ceil(seconds / 86400 / 6);
  const times = Array.from({ length: Math.floor(seconds / tick) + 1 }, (_, index) => index * tick);
  const axis = times.filter((time) => x(time) < width - 30).flatMap((time) => [
    shape("line", { x1: x(time), x2: x(time), y1: 0, y2: height - AXIS }),
    shape("text", { x: x(time), y: height - 5, "text-anchor": "middle" }, duration(time)),
  ]);

  const drawn = names.flatMap((name, lane) => {
    const values = lanes[name] ?? [];
    const most = Math.max(0.01, ...values);
    const scale = most > 0.5 ? Math.ceil(most) : Math.ceil(most * 10) / 10;
    const [top, floor] = [lane * pitch + LANE_GAP, (lane + 1) * pitch];
    const steps = values.map((value, bin) => `V${floor - (value / scale) * (floor - top)}H${x((bin + 1) * step)}`);
    const fill = `var(--${STREAMS.includes(name) ? name : "other"})`;
    return [
      shape("path", { d: `M${LABELS},${floor}${steps.join("")}V${floor}Z`, fill, "data-stream": name }),
      shape("line", { x1: LABELS, x2: width, y1: floor, y2: floor }),
      shape("text", { x: 0, y: (top + floor) / 2 + 4, class: "name" }, name),
      shape("text", { x: LABELS - 6, y: top + 8, "text-anchor": "end" }, count(scale)),
    ];
  });
  svg.replaceChildren(...axis, ...drawn);

  showTips(svg, (px) => {
    const bin = Math.floor((((px - LABELS) / (width - LABELS)) * seconds) / step);
    const known = names.filter((name) => lanes[name]?.[bin] !== undefined);
    const lines = known.map((name) => `${name}: ${lanes[name][bin]}`);
    return known.length ? [`at ${duration(bin * step)}`, ...lines].join("\n") : null;
  });
}
