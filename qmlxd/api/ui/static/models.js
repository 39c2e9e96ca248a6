// The models, the memory that they take, and a cluster's ranks.

import { meter } from "./charts.js";
import { byId, bytes, count, duration, element, headline, quiet } from "./dom.js";
import { keyed, patch } from "./patch.js";
import { dotted, plural } from "./words.js";

const TASKS = { embed: "embeds", rerank: "reranks" };
const TONES = { loaded: "good", unloaded: "plain", failed: "bad" };

const isInMemory = (model) => ["loaded", "loading"].includes(model.state);
export const isSmall = (model) => model.resident || model.task in TASKS;

export function showModels({ models, memory, sidecar, cluster, download }) {
  const inMemoryFirst = [...models].sort((one, other) => isInMemory(other) - isInMemory(one));
  patch(byId("memory"), memory && !cluster && memoryUse(memory, sidecar));
  patch(byId("ranks"), cluster?.ranks.map(rank));
  patch(byId("model-list"), inMemoryFirst.map((each) => model(each, sidecar, download)));
}

// The sidecar is another process, which borrows from the same working set.
function memoryUse({ active_bytes: active, working_set_bytes: room, peak_bytes: peak }, sidecar) {
  const small = sidecar?.active_bytes ?? 0;
  const used = element("strong", {}, bytes(active + small));
  return [
    element("p", { className: "line" }, used, element("span", { className: "quiet" }, ` of ${bytes(room)} in use`)),
    meter(active, room, "Memory", small),
    quiet(sidecar ? element("span", { className: "key small" }, `small models ${bytes(small)}`) : `peak ${bytes(peak)}`),
  ];
}

function model(row, sidecar, download) {
  const numOpen = sidecar?.requests.filter((request) => request.model === row.name).length;
  const facts = dotted(
    row.state === "downloading" && download?.total_bytes && `${bytes(download.done_bytes)} of ${bytes(download.total_bytes)}`,
    row.weight_bytes && bytes(row.weight_bytes),
    row.default ? "default" : (TASKS[row.task] ?? (row.resident && "resident")),
    numOpen && plural(numOpen, "open request"),
    row.fits === false && "does not fit",
    row.context && `context ${count(row.context)}`,
    row.images && "sees",
  );
  const made = element(
    "li",
    {},
    element(
      "p",
      { className: "heading" },
      headline(row.name, row.name),
      row.state && element("span", { className: `badge ${TONES[row.state] ?? ""}` }, row.state),
    ),
    row.state === "failed" ? element("p", { className: "problem" }, row.error) : quiet(...facts),
  );
  return keyed(row.name, made);
}

function rank({ rank: number, host, plan, active_bytes: active, peak_bytes: peak, heartbeat_age_seconds: age }) {
  const use = plan ? `${bytes(active)} of ${bytes(plan.working_set_bytes)}` : bytes(active);
  return element(
    "li",
    {},
    element("p", {}, element("strong", {}, `Rank ${number}`), ` on ${host}`),
    plan && meter(active, plan.working_set_bytes, `Memory of rank ${number}`),
    quiet(...dotted(use, `peak ${bytes(peak)}`, number ? `last heartbeat ${duration(age)} ago` : "this machine")),
  );
}
