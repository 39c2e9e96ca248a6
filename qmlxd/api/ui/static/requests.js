// The running and the queued requests. Each keeps its place in the list from its arrival to its end.

import { isInUse, watchPointer } from "./attention.js";
import { bar, columns, describe, total } from "./charts.js";
import { knownSessions } from "./conversations.js";
import { cancel } from "./daemon.js";
import { byId, count, duration, element, headline, theirs } from "./dom.js";
import { keyed, patch } from "./patch.js";
import { tagAmong, titleAmong } from "./titles.js";
import { decodeSpeed, dotted, percent, plural, prefillSpeed, speed } from "./words.js";

const OUTCOME_MILLISECONDS = 4000; // for which a row at least says what came of a press on Cancel
const PHASES = { restore: "Restoring", prefill: "Reading the prompt", decode: "Replying", queued: "Queued", paused: "Paused" };

const list = byId("requests");
const isPointedAt = watchPointer(list);
const rows = new Map(); // by id: a request, with `opening`, `hasEnded`, and the `outcome` and time of a press on Cancel
let namesModels = false;

export function showRequests(status) {
  const open = [...status.running_requests, ...status.queue].sort((one, other) => other.age_seconds - one.age_seconds);
  for (const row of rows.values()) row.hasEnded = true;
  for (const request of open) {
    const row = rows.get(request.id) ?? {};
    rows.set(request.id, Object.assign(row, request, { opening: status.openings[request.id], hasEnded: false }));
  }
  dropEndedRows();
  namesModels = status.models.filter((model) => model.task === "generate").length > 1;
  const numRunning = status.running_requests.length;
  const counts = dotted(numRunning && `${count(numRunning)} running`, status.num_queued && `${count(status.num_queued)} queued`);
  patch(byId("now-count"), open.length ? counts : "Idle");
  patch(byId("recent"), status.chart && recentChart(status.chart));
  draw();
}

const isJustPressed = (row) => performance.now() - row.pressedAt < OUTCOME_MILLISECONDS;

// Not from under the pointer, where the next press would then hit another request, nor from under the keyboard.
function dropEndedRows() {
  if (isPointedAt()) return;
  for (const item of list.children) {
    const row = rows.get(item.dataset.key);
    if (row.hasEnded && !isJustPressed(row) && !isInUse(item)) rows.delete(row.id);
  }
}

function draw() {
  const sessions = knownSessions();
  const shown = [...rows.values()];
  const names = [...sessions.keys(), ...shown.map((row) => row.session ?? row.id)];
  const openings = [...sessions.values(), ...shown].map((row) => row.opening);
  const item = (row) => {
    const opening = row.opening ?? sessions.get(row.session)?.opening; // only a conversation's first turn has its own
    return request(row, opening && titleAmong(opening, openings), tagAmong(row.session ?? row.id, names));
  };
  patch(list, shown.map(item));
}

function request(row, title, tag) {
  const isCancelled = ["Cancelling", "Cancelled"].includes(row.outcome);
  const isOver = row.hasEnded || isCancelled;
  const phase = row.hasEnded ? "Ended" : PHASES[row.phase];
  const state = isCancelled || isJustPressed(row) ? row.outcome : phase;
  // Not `disabled`, which would drop the focus. A double click's second half may be on another row.
  const onclick = (event) => {
    if (!isOver && event.detail < 2) stop(row);
  };
  const who = dotted(row.client, title && theirs(tag), namesModels && row.model);
  const made = element(
    "li",
    { className: isOver ? "over" : row.phase },
    element(
      "p",
      { className: "heading" },
      headline(title ?? tag, row.opening ?? ""),
      element("span", { className: "quiet line", title: row.session ?? row.id }, who),
    ),
    bar(row, row.prompt_tokens, `${describe(row)} of ${count(row.prompt_tokens)}`),
    element("p", { className: "quiet line" }, dotted(element("span", { className: "phase" }, state), ...(isOver ? [] : figures(row)))),
    element("button", { ariaDisabled: isOver, onclick }, "Cancel"),
  );
  return keyed(row.id, made);
}

function figures(row) {
  const perSecond = (tokens) => tokens > 0 && `${speed(tokens)} tok/s`;
  const wait = row.seconds_left && `about ${duration(row.seconds_left)} to go`;
  if (row.phase === "decode") {
    const restored = `prompt ${percent(row.reused_tokens / row.prompt_tokens)} restored`;
    return [perSecond(decodeSpeed(row)), plural(row.generated_tokens, "token"), restored];
  }
  if (row.phase === "queued") return [`for ${duration(row.age_seconds)}`, plural(row.prompt_tokens, "token"), wait];
  return [row.phase === "prefill" && perSecond(prefillSpeed(row)), wait, `${count(total(row))} of ${count(row.prompt_tokens)}`];
}

async function stop(row) {
  row.outcome = "Cancelling";
  row.pressedAt = performance.now();
  draw();
  try {
    await cancel(row.id);
    row.outcome = "Cancelled";
  } catch (error) {
    row.outcome = error.status === 404 ? "It had already ended" : "Not cancelled; try again";
  }
  draw();
}

function recentChart({ interval_seconds: seconds, reused_tokens: reused, computed_tokens: computed }) {
  const intervals = reused.map((tokens, place) => ({ reused_tokens: tokens, computed_tokens: computed[place] }));
  const period = `last ${duration(seconds * intervals.length)}`;
  return [element("span", { className: "quiet" }, period), columns(intervals, `Prompt tokens in the ${period}`)];
}
