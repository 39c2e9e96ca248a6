// The list of sessions, each with its turns. Rows keep their order, and a new one waits while the list is in use.

import { isInUse, watchPointer } from "./attention.js";
import { report } from "./daemon.js";
import { byId, bytes, count, element, headline, quiet, theirs } from "./dom.js";
import { keyed, patch } from "./patch.js";
import { tagAmong, titleAmong } from "./titles.js";
import { strip } from "./turns.js";
import { explanation } from "./why.js";
import { ago, clock, dotted, plural } from "./words.js";

const FIRST_ROWS = 8;
const MORE_ROWS = 20;
const STOP = '[tabindex="0"]'; // the turn of a row that Tab reaches
const NONE_YET = "None yet. Start an agent with qmlxctl launch, or say something in the chat.";

const list = byId("sessions");
const search = byId("search");
const isPointedAt = watchPointer(list);
const turnsOf = new Map(); // by session: its turns, and its `last_seen` when they were asked for
const stopOf = new Map(); // by session: the turn that last had the focus
let sessions = new Map(); // by name, the latest first
let shown = []; // names
let maxRows = FIRST_ROWS;
let chosen = null; // the turn that is explained: its `session`, its `id` and the report `why`

export const knownSessions = () => sessions;

export function startConversations() {
  search.addEventListener("input", () => {
    maxRows = FIRST_ROWS;
    shown = [];
    rearrange().catch(ignore);
  });
  byId("newer").addEventListener("click", async () => {
    await rearrange().catch(ignore);
    focusRow(list.firstElementChild);
  });
  byId("more").addEventListener("click", async () => {
    const numBefore = shown.length;
    maxRows += MORE_ROWS;
    await rearrange().catch(ignore);
    focusRow(list.children[numBefore]);
  });
  list.addEventListener("keydown", onKey);
}

export async function refreshConversations() {
  const { sessions: rows } = await report("sessions");
  sessions = new Map(rows.map((row) => [row.session, row]));
  shown = shown.filter((name) => sessions.has(name));
  const isHeld = shown.length > 0 && (isPointedAt() || isInUse(list));
  await Promise.all([isHeld ? loadTurns() : rearrange(), loadWhy()]);
}

// Opens a turn from elsewhere on the page.
export async function reveal(session, id) {
  if (!sessions.has(session)) return;
  if (!shown.includes(session)) shown.unshift(session);
  chosen = { session, id, why: {} };
  await loadTurns().catch(ignore);
  await choose(session, id);
  byId("why")?.scrollIntoView({ block: "nearest" });
}

// The next poll says what is wrong with the daemon.
function ignore() {}

function matches() {
  const wanted = folded(search.value).split(/\s+/);
  const textOf = (row) => folded([row.opening, row.session, row.client, row.model].join(" "));
  const isMatch = (row) => wanted.every((word) => textOf(row).includes(word));
  return [...sessions.values()].filter(isMatch).map((row) => row.session);
}

// A title or a tag may be pasted with its ellipsis.
const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("...", " ");

// The rows that are not shown, and are later than some that are.
function newer(latest) {
  const lastShown = latest.findLastIndex((name) => shown.includes(name));
  return latest.filter((name, place) => !shown.includes(name) && (place < lastShown || lastShown < 0));
}

function rearrange() {
  const latest = matches().slice(0, maxRows);
  const staying = shown.filter((name) => latest.includes(name) || name === chosen?.session);
  shown = [...new Set([...newer(latest), ...staying, ...latest])];
  return loadTurns();
}

async function loadTurns() {
  const load = async (session) => {
    const seen = sessions.get(session).last_seen;
    const known = turnsOf.get(session);
    if (!known || known.seen !== seen) turnsOf.set(session, { seen, ...(await report("turns", { session })) });
  };
  for (const name of turnsOf.keys()) if (!shown.includes(name)) turnsOf.delete(name);
  await Promise.all(shown.map(load)).finally(draw);
}

async function loadWhy() {
  const asked = chosen;
  if (!asked || asked.isForgotten) return;
  try {
    asked.why = await report("why", { id: asked.id });
  } catch (error) {
    asked.isForgotten = error.status === 400; // only misses are explained after a restart
  }
  draw();
}

// Explains a turn, or none if `id` is null. The focus is on the strip either way.
function choose(session, id) {
  const focused = id ?? chosen.id;
  chosen = id && { session, id, why: {} };
  focusTurn(session, focused);
  return loadWhy();
}

function focusTurn(session, id) {
  stopOf.set(session, id);
  draw();
  byId(`turn-${id}`)?.focus();
}

const focusRow = (item) => item?.querySelector(STOP)?.focus();

function onKey(event) {
  if (event.key === "Escape" && chosen) choose(chosen.session, null);
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const rows = [...list.children].filter((item) => item.querySelector(STOP));
  focusRow(rows[rows.indexOf(event.target.closest("li")) + step]);
}

function draw() {
  const found = matches();
  const numNewer = newer(found.slice(0, maxRows)).length;
  const numHidden = found.filter((name) => !shown.includes(name)).length - numNewer;
  const names = [...sessions.keys()];
  const openings = [...sessions.values()].map((row) => row.opening);
  patch(list, shown.map((name) => conversation(sessions.get(name), names, openings)));
  patch(byId("no-sessions"), !shown.length && (sessions.size ? "No conversation matches." : NONE_YET));
  patch(byId("newer"), numNewer > 0 && `Show ${count(numNewer)} new`);
  patch(byId("more"), numHidden > 0 && `Show ${count(Math.min(numHidden, MORE_ROWS))} more of ${count(found.length)}`);
}

function conversation(row, names, openings) {
  const { session } = row;
  const turns = turnsOf.get(session)?.turns ?? [];
  const explained = chosen?.session === session && turns.find((turn) => turn.id === chosen.id);
  const tag = tagAmong(session, names);
  const title = row.opening ? titleAmong(row.opening, openings) : tag;
  const actions = {
    stopId: stopOf.get(session),
    chosenId: explained?.id,
    onPress: (turn) => choose(session, turn === explained ? null : turn.id),
    onMove: (turn) => (explained ? choose(session, turn.id) : focusTurn(session, turn.id)),
  };
  const who = dotted(row.client, row.opening && theirs(tag), row.first_seen && `since ${clock(row.first_seen)}`, row.last_seen && ago(row.last_seen));
  const made = element(
    "li",
    {},
    element(
      "div",
      {},
      headline(title, row.opening ?? session),
      element("p", { className: "quiet line", title: session }, who),
      element("p", { className: "quiet line" }, figures(row, turns)),
    ),
    turns.length > 0 ? strip(turns, actions) : quiet("Its turns are not recorded."),
    explained && explanation(session, turns, explained, chosen.why, (turn) => choose(session, turn?.id ?? null)),
  );
  return keyed(session, made);
}

function figures(row, turns) {
  const numTurns = turns.findLast((turn) => turn.number)?.number;
  const misses = turns.filter((turn) => turn.cause);
  // The strip may have scrolled them out of sight.
  const link = { className: "misses", role: "link", title: "Explain the latest", onclick: () => choose(row.session, misses.at(-1).id) };
  const isOpen = turns.some((turn) => !turn.finish);
  const warmth = row.warm ? "warm" : "cold";
  return dotted(
    element("span", { className: `key ${isOpen ? "open" : warmth}` }, isOpen ? "open" : warmth),
    plural(row.context_tokens, "token"),
    numTurns && plural(numTurns, "turn"),
    misses.length && element("span", link, plural(misses.length, "miss", "misses")),
    row.bytes && bytes(row.bytes),
    row.pinned && "pinned",
    row.priority !== "normal" && `${row.priority} priority`,
  );
}
