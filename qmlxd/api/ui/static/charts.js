// Bars and columns of restored and computed tokens, and meters of bytes.

import { count, element } from "./dom.js";

export const describe = (row) => `${count(row.reused_tokens)} restored, ${count(row.computed_tokens)} computed`;
export const total = (row) => row.reused_tokens + row.computed_tokens;

// A part that is not empty always shows.
function part(className, side, share) {
  const made = element("span", { className });
  made.style[side] = share > 0 ? `max(2px, ${(100 * Math.min(share, 1)).toFixed(1)}%)` : "0";
  return made;
}

export function parts(row, side, whole) {
  return [part("reused", side, row.reused_tokens / whole), part("computed", side, row.computed_tokens / whole)];
}

export function bar(row, whole, label) {
  return element("div", { className: "bar", role: "img", ariaLabel: label }, parts(row, "width", whole));
}

// `more` follows `value` in another colour.
export function meter(value, most, label, more = 0) {
  const properties = { className: "bar", role: "meter", ariaLabel: label, ariaValueNow: value + more, ariaValueMax: most };
  return element("div", properties, part("used", "width", value / most), part("small", "width", more / most));
}

// `labelOf` gives what a column says when it is pointed at.
export function columns(rows, label, labelOf = describe) {
  const highest = Math.max(1, ...rows.map(total));
  const column = (row) => element("div", { className: "column", title: labelOf(row) }, parts(row, "height", highest));
  return element("div", { className: "columns", role: "img", ariaLabel: label }, rows.map(column));
}
