// Numbers as text, and text as elements. Nothing here or elsewhere parses text as HTML.

const byId = (id) => document.getElementById(id);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function swatch(background) {
  const made = element("span", "swatch");
  made.style.background = background;
  return made;
}

function scaled(value, base, units) {
  const power = Math.min(Math.floor(Math.log(Math.max(value, 1)) / Math.log(base)), units.length - 1);
  const number = value / base ** power;
  return `${number.toFixed(!power || number >= 100 ? 0 : number >= 10 ? 1 : 2)} ${units[power]}`;
}

const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const flops = (value) => scaled(value, 1000, ["", "k", "M", "G", "T", "P", "E"].map((p) => `${p}FLOP`));
const count = (value) => value.toLocaleString("en");
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
// Rounded down, so that 100% means all; and finer at first, so that a long job is seen to move.
const percent = (share) => `${share < 0.1 ? Math.floor(1000 * share) / 10 : Math.floor(100 * share + 1e-6)}%`;

function duration(seconds) {
  if (seconds < 10) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))} s`;
  const whole = Math.round(seconds);
  const units = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]].filter(([, size]) => whole >= size);
  const [[name, size], [smaller, part] = []] = units;
  const rest = part ? Math.floor((whole % size) / part) : 0;
  return `${Math.floor(whole / size)} ${name}${rest ? ` ${rest} ${smaller}` : ""}`;
}

// `describe` turns a point in the element into the tip's text, or into nothing.
function showTips(target, describe) {
  const tip = byId("tip");
  target.onpointerleave = () => (tip.hidden = true);
  target.onpointermove = ({ clientX, clientY }) => {
    const box = target.getBoundingClientRect();
    tip.textContent = describe(clientX - box.left, clientY - box.top) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${clientY + 16}px`;
  };
}
