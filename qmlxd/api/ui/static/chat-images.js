// The images for the next message: picked, pasted, or dropped anywhere on the page.
// The daemon tries each one, since it reads other formats than a browser does, and returns a thumbnail.

import { Refusal, send } from "./daemon.js";
import { byId, element } from "./dom.js";

const MAX_MIB = 45; // as base64, that is within the route's limit

export const picture = ({ name, thumbnail }) => element("img", { src: thumbnail, alt: name, title: name, draggable: false });

export class Attachments {
  #images = [];
  #trying = null; // while files are tried: a promise of whether all of them were attached
  #listeners;

  constructor(listeners) {
    this.#listeners = listeners;
  }

  get count() {
    return this.#images.length;
  }

  start() {
    byId("attach").addEventListener("click", () => byId("files").click());
    byId("files").addEventListener("change", (event) => {
      this.#attach([...event.target.files]);
      event.target.value = "";
    });
    addEventListener("paste", (event) => this.#onPaste(event));
    addEventListener("dragover", (event) => {
      if (!isTextForAField(event)) event.preventDefault();
      showDropTarget(event.dataTransfer.types.includes("Files"));
    });
    addEventListener("dragleave", () => showDropTarget(false));
    addEventListener("drop", (event) => this.#onDrop(event));
  }

  async whenTried() {
    return this.#trying ?? true;
  }

  take() {
    const images = this.#images;
    this.#set([]);
    return images;
  }

  restore(images) {
    this.#set([...images, ...this.#images]);
  }

  #onPaste(event) {
    const { files } = event.clipboardData;
    if (!files.length || isRichText(event.clipboardData)) return;
    event.preventDefault();
    this.#attach([...files]);
  }

  #onDrop(event) {
    showDropTarget(false);
    if (isTextForAField(event)) return;
    event.preventDefault(); // or the browser would leave the page for the file or the link
    if (!event.dataTransfer.files.length) return;
    this.#attach([...event.dataTransfer.files]);
    byId("message").focus();
  }

  // Files are attached in the order in which they came.
  async #attach(files) {
    const trying = this.#tryAfter(this.#trying, files);
    this.#trying = trying;
    await trying;
    if (this.#trying === trying) this.#trying = null;
  }

  async #tryAfter(earlier, files) {
    const wereEarlierAttached = await (earlier ?? true);
    const problems = [];
    for (const file of files) {
      try {
        const image = await imageOf(file);
        this.#set([...this.#images, image]);
      } catch (error) {
        problems.push(`${file.name} is not attached: ${reasonOf(error)}.`);
      }
    }
    if (problems.length || wereEarlierAttached) this.#listeners.onProblem(problems.join("\n"));
    return wereEarlierAttached && !problems.length;
  }

  #set(images) {
    this.#images = images;
    byId("attached").replaceChildren(...images.map((image) => this.#removable(image)));
    this.#listeners.onChange();
  }

  #removable(image) {
    const remove = () => {
      this.#set(this.#images.filter((other) => other !== image));
      byId("message").focus();
    };
    return element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick: remove }, picture(image));
  }
}

// Word and Excel add a picture of the text that was copied. A copied image has at most its address as text.
function isRichText(clipboard) {
  const text = clipboard.getData("text/plain").trim();
  return clipboard.types.includes("text/html") && text && !/^\w+:\S+$/.test(text);
}

const isTextForAField = ({ target, dataTransfer }) => !dataTransfer.types.includes("Files") && target.matches?.("textarea, input");

function showDropTarget(isShown) {
  byId("chat").classList.toggle("drop-target", isShown);
}

async function imageOf(file) {
  if (file.size > MAX_MIB * 2 ** 20) throw new RangeError(`it is over ${MAX_MIB} MiB`);
  if (!file.size) throw new RangeError("it is empty");
  const url = await dataUrlOf(file);
  const response = await send("/ui/chat/thumbnail", { method: "POST", body: JSON.stringify({ url }) });
  return { name: file.name, url, thumbnail: (await response.json()).url };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(reader.error));
    reader.readAsDataURL(file);
  });
}

function reasonOf(error) {
  if (error.status === 401) return "enter the API key in the field at the top of the page";
  if (error instanceof Refusal || error instanceof RangeError) return error.message;
  return error instanceof DOMException ? "it cannot be read" : "the daemon does not answer";
}
