// The history, as in `qmlxctl stats`: by day, by client, and the costliest misses.

import { columns, describe, total } from "./charts.js";
import { knownSessions, reveal } from "./conversations.js";
import { report } from "./daemon.js";
import { byId, bytes, count, duration, element, quiet, theirs } from "./dom.js";
import { keyed, patch } from "./patch.js";
import { tagAmong } from "./titles.js";
import { dotted, plural } from "./words.js";

const DAYS = 30;

export async function refreshStats() {
  try {
    patch(byId("stats"), stats(await report("stats")));
  } catch (error) {
    if (error.status !== 400) throw error;
    patch(byId("stats"), element("p", { className: "problem" }, error.message)); // the history cannot be read
  }
}

function stats({ totals, days, clients, costliest_misses: misses, method }) {
  if (!days.length) return quiet("No requests yet.");
  const month = lastDays(days);
  const highest = Math.max(...month.map(total));
  const unfinished = totals.unfinished_requests;
  return [
    element("h3", {}, `Prompt tokens by day, up to ${count(highest)}`),
    columns(month, "Prompt tokens by day", (day) => `${day.day}: ${describe(day)}`),
    element("div", { className: "row quiet" }, element("span", {}, month[0].day), element("span", {}, month.at(-1).day)),
    element("div", { className: "table" }, clientTable(clients, totals)),
    quiet(unfinished > 0 && `Not counted: ${plural(unfinished, "request")} that ended early. `, method),
    misses.length > 0 && [element("h3", {}, "The costliest misses"), element("ul", { onkeydown: onKey }, misses.map(miss))],
  ];
}

// Up to the last day that has figures, with the quiet ones in their places.
function lastDays(days) {
  const last = Date.parse(days.at(-1).day);
  return Array.from({ length: DAYS }, (_, place) => {
    const day = new Date(last - (DAYS - 1 - place) * 86_400_000).toISOString().slice(0, 10);
    return days.find((each) => each.day === day) ?? { day, reused_tokens: 0, computed_tokens: 0 };
  });
}

function clientTable(clients, totals) {
  const headings = ["Client", "Requests", "Restored", "Computed", "Saved", "Written"];
  const row = (name, sums) => {
    const tokens = [sums.requests, sums.reused_tokens, sums.computed_tokens].map(count);
    const cells = [...tokens, duration(sums.saved_seconds), bytes(sums.written_bytes)];
    return keyed(name, element("tr", {}, element("th", { scope: "row" }, theirs(name)), cells.map((cell) => element("td", {}, cell))));
  };
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, headings.map((heading) => element("th", { scope: "col" }, heading)))),
    element("tbody", {}, clients.map((client) => row(client.client, client))),
    element("tfoot", {}, row("All", totals)),
  );
}

// The list is one stop for the Tab key.
function miss(row, place) {
  const link = element("button", { className: "link", tabIndex: place ? -1 : 0, onclick: () => reveal(row.session, row.id) }, row.cause);
  const cost = `${plural(row.tokens, "token")} in ${duration(row.seconds)}`;
  const tag = theirs(tagAmong(row.session, [...knownSessions().keys()]));
  return keyed(row.id, element("li", {}, dotted(link, cost, theirs(row.client), tag, element("time", {}, row.day))));
}

function onKey(event) {
  const item = event.target.closest("li");
  const next = { ArrowUp: item.previousElementSibling, ArrowDown: item.nextElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("button").focus();
}
