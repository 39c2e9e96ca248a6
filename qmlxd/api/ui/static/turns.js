// A conversation's turns as a strip of columns, with its misses marked. It is one stop for the Tab key.

import { describe, parts, total } from "./charts.js";
import { count, element } from "./dom.js";
import { keyed } from "./patch.js";

// A turn gets its number when it ends, and keeps it.
export function nameOf(turn) {
  if (turn.number) return `Turn ${count(turn.number)}`;
  return turn.finish ? "An earlier turn" : "The open turn";
}

// What became of a turn that has not ended with its reply, or else "".
export function outcomeOf(turn) {
  if (["stop", "length", "tool_calls"].includes(turn.finish)) return "";
  if (!turn.finish) return total(turn) ? "" : "Waiting to start";
  const how = turn.finish === "cancelled" ? "Cancelled" : `Ended by ${turn.finish}`;
  if (!total(turn) && !turn.cause) return `${how} while queued`;
  return turn.generated_tokens ? `${how} during its reply` : `${how} before its first token`;
}

// The nearest miss before (-1) or after (1) a turn.
export function nextMiss(turns, turn, direction) {
  const place = turns.indexOf(turn);
  const beyond = direction < 0 ? turns.slice(0, place).reverse() : turns.slice(place + 1);
  return beyond.find((each) => each.cause);
}

// Where a key leads from a turn: undefined if it is none of these keys.
function turnAfterKey(turns, turn, key) {
  const place = turns.indexOf(turn);
  const steps = {
    ArrowLeft: turns[place - 1],
    ArrowRight: turns[place + 1],
    Home: turns[0],
    End: turns.at(-1),
    PageUp: nextMiss(turns, turn, -1),
    PageDown: nextMiss(turns, turn, 1),
  };
  return key in steps ? (steps[key] ?? turn) : undefined;
}

// `stopId` is the turn that Tab reaches. `onPress` and `onMove` get a turn.
export function strip(turns, { stopId, chosenId, onPress, onMove }) {
  const highest = Math.max(1, ...turns.map(total));
  const stop = turns.find((turn) => turn.id === stopId) ?? turns.at(-1);

  function column(turn) {
    const label = `${nameOf(turn)}: ${outcomeOf(turn) || describe(turn)}${turn.cause ? ` (miss: ${turn.cause})` : ""}`;
    const isFirst = turn.cause === "new" && (turn.number ? turn.number === 1 : turn === turns[0]); // no cache could have helped it
    const properties = {
      id: `turn-${turn.id}`,
      className: ["column", turn.cause && "miss", isFirst && "first", outcomeOf(turn) && "unfinished"].filter(Boolean).join(" "),
      title: label,
      ariaLabel: label,
      ariaExpanded: turn.id === chosenId,
      tabIndex: turn === stop ? 0 : -1,
      onclick: () => onPress(turn),
      onkeydown: (event) => move(event, turn),
    };
    return keyed(turn.id, element("button", properties, parts(turn, "height", highest)));
  }

  function move(event, from) {
    const to = !(event.altKey || event.metaKey || event.ctrlKey) && turnAfterKey(turns, from, event.key);
    if (!to) return;
    event.preventDefault();
    onMove(to);
  }

  // Of a long conversation, only the misses come before its latest turns.
  function gapBefore(turn, place) {
    const missing = turn.number - (turns[place - 1]?.number ?? 0) - 1;
    return missing > 0 && element("span", { className: "gap", title: `${count(missing)} more` });
  }

  const all = turns.flatMap((turn, place) => [gapBefore(turn, place), column(turn)]);
  const toolbar = element("div", { className: "columns", role: "toolbar", ariaLabel: "Turns" }, all);
  return element("div", { className: "strip", tabIndex: -1 }, toolbar);
}
