// Keeps the chat's log at its end while a reply grows, unless the reader has scrolled up or is selecting text.

import { byId } from "./dom.js";

const SLACK_PIXELS = 4; // positions are rounded

let endWasAt = 0;

export function goToTheEnd() {
  const log = byId("turns");
  log.scrollTop = log.scrollHeight;
  endWasAt = log.scrollTop;
}

export function following(change) {
  const log = byId("turns");
  const isAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < SLACK_PIXELS;
  const hasStayed = Math.abs(log.scrollTop - endWasAt) < SLACK_PIXELS; // as when the box below has grown
  const selection = getSelection();
  const isSelecting = !selection.isCollapsed && log.contains(selection.anchorNode);
  change();
  if ((isAtTheEnd || hasStayed) && !isSelecting) goToTheEnd();
}
