// Tells whether somebody is using a list, whose rows must then stay where they are.

const POINTER_MILLISECONDS = 10_000; // a pointer that has rested for longer was only left there

// Returns a function that says whether a mouse is over `list`, or a finger has just been on it.
export function watchPointer(list) {
  let seenAt = -Infinity;
  for (const name of ["pointermove", "pointerdown", "wheel"]) {
    list.addEventListener(name, () => (seenAt = performance.now()), { passive: true });
  }
  list.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "mouse") seenAt = -Infinity;
  });
  return () => performance.now() - seenAt < POINTER_MILLISECONDS;
}

// Whether the keyboard's focus or selected text is within an element.
export function isInUse(part) {
  const { isCollapsed, anchorNode } = getSelection();
  return Boolean(part.querySelector(":focus-visible")) || (!isCollapsed && part.contains(anchorNode));
}
