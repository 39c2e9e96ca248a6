// Shows Markdown that is still being written. The daemon parses it (markdown.py), and the page builds the tree that it
// gets with DOM calls. Only the last blocks are sent each time, and they are changed in place, so a selection stays.

import { ask } from "./daemon.js";
import { element } from "./dom.js";

const MIN_PAUSE_MILLISECONDS = 60;
const PAUSE_PER_PARSE = 20; // times the last parse's CPU time, which the daemon takes from its model
const COPIED_MILLISECONDS = 1500;

export class Markdown {
  element = element("div", { className: "answer" });
  #applying; // runs each change of the element
  #openText = ""; // the source of the blocks that may still change
  #newText = "";
  #numSettled = 0; // blocks
  #plainText = null; // a text node for all the rest, once a parse has failed
  #parseSeconds = 0;
  #updating = null;
  #endPause = null;
  #isWhole = false;

  constructor(applying) {
    this.#applying = applying;
  }

  add(text) {
    this.#newText += text;
    this.#updating ??= this.#update();
  }

  // Call it after the last text.
  async whenShown() {
    this.#isWhole = true;
    this.#endPause?.();
    await this.#updating;
  }

  async #update() {
    while (this.#newText) {
      await this.#showNewText();
      if (!this.#isWhole) await this.#pause();
    }
    this.#updating = null;
  }

  #pause() {
    return new Promise((resolve) => {
      this.#endPause = resolve;
      setTimeout(resolve, Math.max(this.#parseSeconds * 1000 * PAUSE_PER_PARSE, MIN_PAUSE_MILLISECONDS));
    });
  }

  async #showNewText() {
    const text = this.#openText + this.#newText;
    this.#openText = "";
    this.#newText = "";
    if (this.#plainText) return this.#applying(() => this.#plainText.appendData(text));
    try {
      const blocks = await ask("/ui/chat/markdown", { method: "POST", body: JSON.stringify({ text }) });
      this.#applying(() => showNodes(this.element, [...blocks.settled, ...blocks.open], this.#numSettled));
      this.#numSettled += blocks.settled.length;
      this.#openText = blocks.open_text;
      this.#parseSeconds = blocks.cpu_seconds;
    } catch {
      this.#fallBackTo(text);
    }
  }

  #fallBackTo(text) {
    this.#plainText = new Text(text);
    this.#parseSeconds = 0;
    this.#applying(() => {
      showNodes(this.element, [], this.#numSettled);
      this.element.append(element("p", { className: "text", dir: "auto" }, this.#plainText));
    });
  }
}

const sources = new WeakMap(); // the node of the tree that each DOM node shows

// Makes a parent's children from `first` on show these nodes, and keeps each one that is of the same kind as before.
function showNodes(parent, nodes, first = 0) {
  nodes.forEach((node, index) => {
    let child = parent.childNodes[first + index];
    if (!child || kindOf(sources.get(child)) !== kindOf(node)) {
      const made = create(node);
      if (child) child.replaceWith(made);
      else parent.append(made);
      child = made;
    }
    sources.set(child, node);
    if (child instanceof Text) setText(child, node);
    else showNodes(holderIn(child), node.children);
  });
  while (parent.childNodes.length > first + nodes.length) parent.lastChild.remove();
}

const kindOf = (node) => (typeof node === "string" ? "text" : [node.tag, node.href, node.start, node.align, node.language].join(" "));

// Replaces only the end that differs, which leaves a selection before it alone.
function setText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  node.replaceData(same, old.length - same, text.slice(same));
}

function create(node) {
  if (typeof node === "string") return new Text();
  const { tag, href, start = 1, align, language } = node;
  switch (tag) {
    case "a":
      return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
    case "ol":
      return element("ol", { start, dir: "auto" });
    case "th":
    case "td":
      return element(tag, { className: align ?? "" });
    case "table":
      return element("div", { className: "table" }, element("table"));
    case "pre":
      return codeBlock(language);
    default:
      return element(tag, /^(p|ul|h\d)$/.test(tag) ? { dir: "auto" } : {});
  }
}

// A table and a code block have a frame around the element that holds their children.
const holderIn = (made) => (made.tagName === "DIV" ? made.lastChild : made);

function codeBlock(language) {
  const code = element("pre");
  const copy = copyButton("Copy the code", () => code.textContent);
  return element("div", { className: "code" }, element("div", { className: "code-bar" }, element("span", {}, language), copy), code);
}

export function copyButton(name, getText) {
  const button = element("button", { type: "button", className: "copy", ariaLabel: name }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  });
  return button;
}

// `navigator.clipboard` is missing where the page comes over plain HTTP from another machine.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const focused = document.activeElement;
  const field = element("textarea", { value: text, className: "off-screen" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}
