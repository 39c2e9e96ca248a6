// Keeps the page in step with the daemon.

import { fromPublicStatus, showActivity } from "./activity.js";
import { offerCards, offerModels, startChat } from "./chat.js";
import { showConversations } from "./conversations.js";
import { Refusal, ask, enter, health, isOwner, report } from "./daemon.js";
import { byId, bytes } from "./dom.js";
import { showKeyField, startKeyField } from "./key.js";
import { showStats } from "./stats.js";

const POLL_MILLISECONDS = 700;
const REPORT_MILLISECONDS = 5000; // the dearer reports are asked for this often, and whenever a request ends
const STATES = {
  loaded: { name: "Ready", tone: "good" },
  loading: { name: "Loading", notice: "The model is loading. Requests wait for it." },
  unloaded: { name: "Unloaded", notice: "The model is unloaded. The next request loads it, and conversations stay warm." },
  stopping: { name: "Stopping", tone: "bad", notice: "The daemon is stopping." },
  gone: { name: "Gone", tone: "bad", notice: "The daemon does not answer. These are its last figures; the page keeps trying." },
};

let reported = { at: -Infinity, requests: null };
let linkIsTooOld = false;

function showState(state, more) {
  const { name, tone = "", notice } = STATES[state];
  const said = [notice, more].filter(Boolean).join(" ");
  byId("state").className = `badge ${tone}`;
  byId("notice").hidden = !said;
  document.body.classList.toggle("stale", state === "gone");
  // A screen reader would say them again at every poll.
  if (byId("state").textContent !== name) byId("state").textContent = name;
  if (byId("notice").textContent !== said) byId("notice").textContent = said;
}

function showRole() {
  for (const section of document.querySelectorAll(".owner")) section.hidden = !isOwner();
  byId("guest").hidden = isOwner();
}

// These two return what the notice should add, if anything.
async function showAsOwner() {
  const status = await report("status");
  showKeyField(false);
  showActivity(status);
  offerModels(status.models);
  const inMemory = status.models.find((model) => ["loading", "loaded"].includes(model.state));
  byId("model").textContent = inMemory?.name ?? status.model;
  if (status.totals.requests !== reported.requests || performance.now() - reported.at > REPORT_MILLISECONDS) {
    reported = { at: performance.now(), requests: status.totals.requests };
    await Promise.all([showConversations(), showStats()]);
  }
  const { download } = status;
  return download && `Downloading ${download.model}: ${bytes(download.done_bytes)} of ${bytes(download.total_bytes)}.`;
}

async function showAsGuest(isReady) {
  showActivity(fromPublicStatus(await ask("/v1/status")));
  showKeyField(false);
  if (isReady) offerCards((await ask("/v1/models")).data);
  return linkIsTooOld && "This link has expired; run qmlxctl ui for a new one.";
}

function explainRefusal(error) {
  if (error.status !== 401) return error.message;
  showKeyField(true);
  return "";
}

async function refresh() {
  try {
    const { status, ready, residence, model } = await health();
    if (!isOwner()) byId("model").textContent = model ?? "";
    const more = await (isOwner() ? showAsOwner() : showAsGuest(ready)).catch((error) => {
      if (error instanceof Refusal) return explainRefusal(error);
      throw error;
    });
    showState(["draining", "failed"].includes(status) ? "stopping" : (residence ?? "loaded"), more);
  } catch {
    showState("gone");
  }
  showRole();
}

async function followLink() {
  linkIsTooOld = !(await enter());
}

addEventListener("hashchange", followLink);
startKeyField();
startChat();
await followLink();
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
