// The chat's choice of a model, among those that generate text.

import { byId } from "./dom.js";

let models = [];
let isKept = false; // until then the choice follows the loaded model, so that a first message swaps out nobody's
let onChange;

export function startModels(listeners) {
  ({ onChange } = listeners);
  byId("chat-model").addEventListener("change", () => {
    keepModel();
    onChange();
  });
}

export function keepModel() {
  isKept = true;
}

// It has no name while none is on offer, and the daemon then takes its default.
export const chosenModel = () => models.find((model) => model.name === byId("chat-model").value) ?? {};

// From the owner's status.
export function offerModels(rows) {
  offer(
    rows.map((row) => ({
      name: row.name,
      task: row.task,
      context: row.context,
      isBlind: row.images === false,
      isLoaded: row.state === "loaded" && !row.resident,
    })),
  );
}

// From /v1/models.
export function offerCards(cards) {
  offer(
    cards.map((card) => ({
      name: card.id,
      task: card.task,
      context: card.context_length,
      isBlind: !card.input_modalities.includes("image"),
    })),
  );
}

function offer(all) {
  const offered = all.filter((model) => model.task === "generate");
  if (JSON.stringify(offered) === JSON.stringify(models)) return; // a list that is open must not be redrawn
  const preferred = isKept ? chosenModel() : offered.find((model) => model.isLoaded);
  models = offered;
  const select = byId("chat-model");
  select.replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === preferred?.name)));
  select.hidden = models.length < 2;
  onChange();
}
