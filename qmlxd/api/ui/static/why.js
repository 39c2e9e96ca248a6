// One turn in full: what it cost, and why it missed, as `qmlxctl why` says it.

import { describe, total } from "./charts.js";
import { count, duration, element, fields, theirs } from "./dom.js";
import { nameOf, nextMiss, outcomeOf } from "./turns.js";
import { clock, decodeSpeed, dotted, plural, speed } from "./words.js";

const CAUSES = {
  new: "No earlier prompt went on like this one.",
  diverged: "The client changed something that it had sent before.",
  evicted: "The last turn's checkpoint was evicted, or there was no room to save it.",
  corrupt: "A record was damaged or could not be read.",
  "no state there": "The tokens are known, but no recurrent state was kept that far along.",
  "other model": "This conversation was cached with other weights, or at another precision.",
};

// `why` is that report, or {} of a turn that it has forgotten. `choose` gets another turn, or null to close this.
export function explanation(session, turns, turn, why, choose) {
  // The strip's keys do the same, so these are no stops for the Tab key.
  const button = (label, target) => {
    const properties = { className: "link", tabIndex: -1, disabled: target === undefined, onclick: () => choose(target) };
    return element("button", properties, label);
  };
  const { miss, kept, not_kept: notKept } = why;
  return element(
    "div",
    { id: "why", role: "region", ariaLabel: "The chosen turn", ariaLive: "polite" },
    element(
      "div",
      { className: "row" },
      element("strong", {}, dotted(nameOf(turn), clock(turn.arrived))),
      button("Previous miss", nextMiss(turns, turn, -1)),
      button("Next miss", nextMiss(turns, turn, 1)),
      button("Close", null),
    ),
    fields([
      ["Outcome", outcomeOf(turn) && `${outcomeOf(turn)}.`],
      ["Cause", cause(turn, miss)],
      ["Where", miss && place(miss, turn)],
      ["Cached", miss?.old && excerpt(miss.before, "del", miss.old)],
      ["Sent", miss?.new && excerpt(miss.before, "ins", miss.new)],
      ["Kept", kept?.changed.length && `The client changed: ${kept.changed.join(", ")}. The prompt went on from its last.`],
      ["Not kept", notKept && `The prompt is as it was sent, because ${notKept}.`],
      ["Prompt", `${plural(turn.prompt_tokens, "token")}: ${describe(turn)}`],
      ["Reply", turn.generated_tokens && reply(turn)],
      ["Request", dotted(turn.id, turn.model)],
      ["Session", theirs(session)],
    ]),
  );
}

function cause(turn, miss) {
  if (!turn.cause) return total(turn) > 0 && "No miss.";
  return [element("strong", {}, turn.cause), `. ${miss?.image ? `An image was ${miss.image}.` : CAUSES[turn.cause]}`];
}

function reply(turn) {
  const pace = decodeSpeed(turn) > 0 ? ` at ${speed(decodeSpeed(turn))} tok/s` : "";
  return `${plural(turn.generated_tokens, "token")}${pace}, the first after ${duration(turn.first_token_seconds ?? 0)}`;
}

function place(miss, turn) {
  const token = `Token ${count(miss.position)} of ${count(turn.prompt_tokens)}`;
  if (miss.message !== null) return `${token}, in message ${miss.message} (${miss.role})`;
  if (miss.role) return `${token}, in the ${miss.role === "tools" ? "tools" : "system text"}`;
  return token;
}

function excerpt(before, tag, text) {
  const inOneLine = (words) => words.replaceAll("\n", " \u21b5 ");
  return element("bdi", { className: "excerpt" }, inOneLine(before).trimStart(), element(tag, {}, inOneLine(text)));
}
