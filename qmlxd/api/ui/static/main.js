// Keeps the page in step with the daemon: it polls the status, and asks for the dearer reports when that has changed.

import { offerCards, offerModels, startChat } from "./chat.js";
import { refreshConversations, startConversations } from "./conversations.js";
import { enter, isOwner, report } from "./daemon.js";
import { byId } from "./dom.js";
import { publicState, publicStatus } from "./guest.js";
import { showGone, showState } from "./header.js";
import { keyField, showKeyField, startKeyField } from "./key.js";
import { showModels } from "./models.js";
import { showOverview } from "./overview.js";
import { showRequests } from "./requests.js";
import { refreshStats } from "./stats.js";

// In milliseconds. A hidden page draws nothing, and polls only to keep its token.
const POLL = { busy: 700, idle: 1500, hidden: 60_000 };
const REPORTS = { soonest: 1400, latest: 30_000 };
const REPORTS_SHARE = 0.1; // of the time, at most: with a large cache they are slow, and hold the GIL from the model
const LINK_IS_SPENT = "This link has expired or has been used; run qmlxctl ui for a new one.";
const TOKEN_IS_SPENT = "Your access has expired; run qmlxctl ui to see your conversations again.";

let reported = { at: -Infinity, signature: "", took: 0, isUnderWay: false };
let whyAGuest = "";
let wasOwner = false;
let wake = () => {};

// It never holds up the status, and what fails is asked for again.
async function refreshReports({ pid, totals, cache, openings }) {
  const signature = JSON.stringify([pid, totals.requests, cache.bytes, Object.keys(openings)]);
  const soonest = Math.max(REPORTS.soonest, reported.took / REPORTS_SHARE);
  const dueAfter = signature === reported.signature ? REPORTS.latest : Math.min(soonest, REPORTS.latest);
  const now = performance.now();
  if (reported.isUnderWay || now - reported.at < dueAfter) return;
  reported = { at: now, signature, took: 0, isUnderWay: true };
  const results = await Promise.allSettled([refreshConversations(), refreshStats()]);
  reported.took = performance.now() - now;
  reported.isUnderWay = false;
  for (const { reason } of results.filter(({ status }) => status === "rejected")) {
    reported.signature = "";
    console.warn(reason);
  }
}

// A guest who lacks the key gets only the daemon's state.
async function askForStatus() {
  if (isOwner()) {
    try {
      return await report("status");
    } catch (error) {
      if (error.code !== "no_token") throw error;
    }
  }
  const state = await publicState();
  try {
    return await publicStatus(state);
  } catch (error) {
    if (error.status !== 401) throw error;
    return { ...state, needsKey: true };
  }
}

function showRole() {
  if (wasOwner && !isOwner()) whyAGuest = TOKEN_IS_SPENT;
  wasOwner = isOwner();
  for (const section of document.querySelectorAll(".owner")) section.hidden = !wasOwner;
  byId("guest").hidden = wasOwner;
}

function show(status) {
  showRole();
  showState(status, !isOwner() && whyAGuest);
  showKeyField(Boolean(status.needsKey));
  if (status.needsKey) return;
  showOverview(status);
  showRequests(status);
  showModels(status);
  if (status.cards) {
    offerCards(status.cards);
  } else {
    offerModels(status.models);
    refreshReports(status);
  }
}

// Returns how long to wait for the next.
async function poll() {
  if (!(await enter())) whyAGuest = LINK_IS_SPENT;
  wasOwner ||= isOwner();
  if (document.hidden) {
    if (isOwner()) await report("status").catch(() => {});
    return POLL.hidden;
  }
  const status = await askForStatus().catch(showGone);
  if (!status) return POLL.idle;
  show(status);
  return status.running_requests?.length || status.num_queued ? POLL.busy : POLL.idle;
}

// No `await` may stand at a module's top level: if one resumes while the page is left, WebKit spins for ever.
async function keepPolling() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    const milliseconds = await poll().catch((error) => {
      reportError(error); // a later daemon's status may not fit this page, which must go on to say so
      return POLL.idle;
    });
    const timer = setTimeout(wake, milliseconds);
    await woken;
    clearTimeout(timer);
  }
}

function pollNow() {
  reported.at = -Infinity;
  wake();
}

addEventListener("hashchange", pollNow);
addEventListener("storage", pollNow); // another tab has followed a link
document.addEventListener("visibilitychange", pollNow);
keyField.addEventListener("accepted", pollNow);
startKeyField();
startChat();
startConversations();
keepPolling();
