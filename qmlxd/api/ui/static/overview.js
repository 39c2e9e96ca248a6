// The four figures at the top: the two speeds, the reuse and the cache.

import { meter } from "./charts.js";
import { byId, bytes, element } from "./dom.js";
import { patch } from "./patch.js";
import { decodeSpeed, percent, plural, prefillSpeed, speed } from "./words.js";

const UNKNOWN = "\u2013";

export function showOverview({ running_requests: running, totals, cache }) {
  const speeds = (phase, speedOf) => running.filter((request) => request.phase === phase).map(speedOf).filter(Boolean);
  const decoding = speeds("decode", decodeSpeed);
  const together = decoding.reduce((sum, each) => sum + each, 0);
  const reading = Math.max(0, ...speeds("prefill", prefillSpeed)); // one prompt is read at a time
  const hasReuse = Number.isFinite(totals.reuse);
  patch(byId("decode"), speedFigure(together, totals.decode_tokens_per_second, `now, for ${plural(decoding.length, "reply", "replies")}`));
  patch(byId("prefill"), speedFigure(reading, totals.prefill_tokens_per_second, "now"));
  patch(byId("reuse"), hasReuse ? figure(percent(totals.reuse), "", `over ${plural(totals.requests, "request")}`) : figure(UNKNOWN));
  patch(byId("cache"), cacheFigure(cache));
  patch(byId("cache-problem"), cache.error ?? cache.warning);
}

function figure(value, unit = "", note = "") {
  return [
    element("p", { className: "figure" }, element("strong", {}, value), unit && ` ${unit}`),
    element("p", { className: "quiet line", title: note }, note),
  ];
}

function speedFigure(now, average, noteOfNow) {
  if (now) return figure(speed(now), "tok/s", noteOfNow);
  return average > 0 ? figure(speed(average), "tok/s", "on average") : figure(UNKNOWN);
}

// Nothing is known of it until a model has opened its store.
function cacheFigure({ bytes: size, limit_bytes: limit, limited_by: limitedBy }) {
  if (!Number.isFinite(size)) return figure(UNKNOWN, "", "not known yet");
  if (!limit && limitedBy !== "disk") return figure(bytes(size), "", "with no cap");
  const note = `of ${bytes(limit)}${limitedBy === "disk" ? " (disk limit)" : ""}`;
  return [figure(bytes(size), "", note), meter(size, limit, "The cache")];
}
