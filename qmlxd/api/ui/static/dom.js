// Building the page's elements. Every string becomes a text node, so nothing that a client or a model wrote is markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const quiet = (...children) => element("p", { className: "quiet" }, ...children);

// Somebody else's text, whose writing direction must not spill over.
export const theirs = (text) => element("bdi", {}, text);

// Somebody else's text as a heading of one line, which loses its end in whichever direction it is written.
export const headline = (text, title) => element("strong", { className: "line headline", dir: "auto", title }, text);

export function fields(pairs) {
  const shown = pairs.filter(([, value]) => value);
  return element("dl", {}, shown.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

export const count = (number) => number.toLocaleString("en");

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 2 * 3600) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${(seconds / 3600).toFixed(1)} h`;
  return `${Math.round(seconds / 86400)} days`;
}
