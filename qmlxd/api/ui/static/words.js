// Figures and times, as the reports write them.

import { count, duration } from "./dom.js";

export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const percent = (share) => `${Math.floor(100 * share)}%`;
export const speed = (perSecond) => (perSecond < 100 ? perSecond.toFixed(1) : count(Math.round(perSecond)));

// The parts that are there, with dots between them.
export const dotted = (...parts) => parts.filter(Boolean).flatMap((part, place) => (place ? [" \u00b7 ", part] : [part]));

// A reply's first token is part of its prefill.
export const decodeSpeed = (row) => (row.decode_seconds ? (row.generated_tokens - 1) / row.decode_seconds : 0);
export const prefillSpeed = (row) => (row.prefill_seconds ? row.computed_tokens / row.prefill_seconds : 0);

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  return seconds < 120 ? "just now" : `${duration(seconds)} ago`;
}

const TIME = new Intl.DateTimeFormat(undefined, { hour: "numeric", minute: "2-digit" });
const DAY_AND_TIME = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export function clock(time) {
  const date = new Date(1000 * time);
  return (date.toDateString() === new Date().toDateString() ? TIME : DAY_AND_TIME).format(date);
}
