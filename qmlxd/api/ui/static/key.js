// The field for the API key. It shows while the daemon wants a key, and only a key that works is kept.

import { Refusal, tryKey } from "./daemon.js";
import { byId } from "./dom.js";

export const keyField = new EventTarget(); // it fires "accepted"

export function showKeyField(isNeeded) {
  byId("key-form").hidden = !isNeeded;
}

export function startKeyField() {
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
  byId("key").addEventListener("input", () => showProblem(""));
}

async function submit() {
  const field = byId("key");
  try {
    await tryKey(field.value);
  } catch (error) {
    showProblem(error instanceof Refusal ? "The daemon refuses that key." : "The daemon did not answer. Check the key, and try again.");
    field.select();
    return;
  }
  field.value = "";
  showProblem("");
  showKeyField(false);
  keyField.dispatchEvent(new Event("accepted"));
}

function showProblem(problem) {
  byId("key-problem").textContent = problem;
  byId("key").ariaInvalid = Boolean(problem);
}
