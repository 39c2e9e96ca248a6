// What a page without the owner's token can know: /v1/status and /v1/models, in the shape of the owner's status.

import { ask, health } from "./daemon.js";

const MODELS_MILLISECONDS = 15_000;
const STATES = { healthy: "ready", draining: "stopping" };

let listed = { at: -Infinity, cards: [] };

// It needs no key.
export async function publicState() {
  const { status, residence, model } = await health();
  return { state: STATES[status] ?? status, residence, model };
}

export async function publicStatus(state) {
  const status = await ask("/v1/status");
  const open = status.requests.map(request);
  const cards = state.state === "ready" ? await modelCards() : listed.cards; // /v1/models waits for the first load
  const queue = open.filter(({ phase }) => phase === "queued");
  return {
    ...state,
    running_requests: open.filter(({ phase }) => phase !== "queued"),
    queue,
    num_queued: queue.length,
    openings: {},
    cache: status.cache ?? {},
    totals: {
      requests: status.total_requests_processed,
      decode_tokens_per_second: status.generation_tps,
      prefill_tokens_per_second: status.prompt_tps,
    },
    cards,
    models: cards.map((card) => ({ name: card.id, task: card.task, context: card.context_length })),
  };
}

function request(row) {
  return {
    id: row.request_id,
    phase: row.phase === "generation" ? "decode" : row.phase,
    age_seconds: row.elapsed_s,
    prompt_tokens: row.prompt_tokens,
    reused_tokens: row.cached_tokens,
    computed_tokens: Math.max(Math.round(row.progress * row.prompt_tokens) - row.cached_tokens, 0),
    generated_tokens: row.completion_tokens,
  };
}

async function modelCards() {
  if (performance.now() - listed.at > MODELS_MILLISECONDS) {
    const { data } = await ask("/v1/models");
    listed = { at: performance.now(), cards: data };
  }
  return listed.cards;
}
