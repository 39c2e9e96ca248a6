// Brings a part of the page up to date in place, so that a refresh disturbs no focus, selection, scroll or press.
// An element with a `data-key` stays the same element wherever it moves. The others are matched in their order.

const HANDLERS = ["onclick", "onkeydown"];

export function patch(parent, ...children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  patchChildren(parent, wanted.map((child) => (child instanceof Node ? child : new Text(child))));
}

export function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(parent, wanted) {
  const unused = new Map();
  for (const node of parent.childNodes) {
    if (!unused.has(kindOf(node))) unused.set(kindOf(node), []);
    unused.get(kindOf(node)).push(node);
  }
  const nodes = wanted.map((node) => {
    const old = unused.get(kindOf(node))?.shift();
    return old ? patchNode(old, node) : node;
  });
  // These go first, or every node behind them would be moved, and lose the focus.
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(old, wanted) {
  if (old instanceof Text) {
    if (old.data !== wanted.data && !endsASelection(old)) old.data = wanted.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the policy forbids the attribute
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = wanted[name];
  patchChildren(old, [...wanted.childNodes]);
  return old;
}

function endsASelection(text) {
  const { isCollapsed, anchorNode, focusNode } = getSelection();
  return !isCollapsed && [anchorNode, focusNode].includes(text);
}
