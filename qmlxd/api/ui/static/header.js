// The top line: the model, the daemon's state, and what the reader should know about it.

import { Refusal } from "./daemon.js";
import { byId, bytes } from "./dom.js";
import { isSmall } from "./models.js";
import { patch } from "./patch.js";

const STATES = {
  loaded: { name: "Ready", tone: "good" },
  loading: { name: "Loading", notice: "The model is loading. Requests wait for it." },
  unloaded: { name: "Unloaded", tone: "plain", notice: "The next request loads the model, and conversations stay warm." },
  stopping: { name: "Stopping", tone: "bad", notice: "The daemon is stopping." },
  gone: { name: "Gone", tone: "bad", notice: "The daemon does not answer. These are its last figures, and the page comes back with it." },
};

let firstVersion;

export function showState({ state, residence, model, models = [], download, version }, remark) {
  const inMemory = models.find((each) => ["loading", "loaded"].includes(each.state) && !isSmall(each));
  firstVersion ??= version;
  patch(byId("model"), inMemory?.name ?? model);
  draw(
    ["stopping", "failed"].includes(state) ? "stopping" : residence,
    download && `Downloading ${download.model}: ${bytes(download.done_bytes)} of ${bytes(download.total_bytes)}.`,
    version && version !== firstVersion && `The daemon is now version ${version}; reload for its page.`,
    remark,
  );
}

export function showGone(error) {
  draw("gone", error instanceof Refusal && `(${error.message})`);
}

function draw(state, ...remarks) {
  const { name, tone = "", notice } = STATES[state];
  byId("state").className = `badge ${tone}`;
  patch(byId("state"), name);
  patch(byId("notice"), [notice, ...remarks].filter(Boolean).join(" "));
  document.body.classList.toggle("stale", state === "gone");
}
