// A chat through /v1/chat/completions, as any other client would have it.

import { send } from "./daemon.js";
import { byId, count, duration, element, quiet, redraw } from "./dom.js";

const NEAR_THE_END = 40; // pixels within which the log follows a reply

let messages = [];
let session = newSession();
let images = []; // data URLs, for the next message
let underWay = null; // the AbortController of the reply
let models = [];

function newSession() {
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return `page-${random.toString(16)}`;
}

export function offerModels(offered) {
  models = offered;
  const select = byId("chat-model");
  const chosen = select.value;
  redraw("chat-model", offered.map((model) => model.name), (names) => names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = offered.length < 2;
}

export function offerCards(cards) {
  offerModels(cards.map((card) => ({ name: card.id, images: card.input_modalities.includes("image") })));
}

export function startChat() {
  const box = byId("message");
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    say();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    say();
  });
  box.addEventListener("paste", (event) => attach(event.clipboardData.files));
  byId("attach").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", (event) => {
    attach(event.target.files);
    event.target.value = "";
  });
  byId("stop").addEventListener("click", () => underWay?.abort());
  byId("chat").addEventListener("keydown", (event) => event.key === "Escape" && underWay?.abort());
  byId("new-chat").addEventListener("click", startAnew);
}

function startAnew() {
  underWay?.abort();
  messages = [];
  session = newSession();
  byId("turns").replaceChildren();
  byId("message").focus();
}

function attach(files) {
  for (const file of [...files].filter((each) => each.type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.addEventListener("load", () => setImages([...images, reader.result]));
    reader.readAsDataURL(file);
  }
}

function setImages(urls) {
  images = urls;
  const removable = (url, place) => {
    const remove = () => {
      setImages(images.filter((_, other) => other !== place));
      byId("message").focus();
    };
    return element("button", { type: "button", ariaLabel: `Remove image ${place + 1}`, onclick: remove }, picture(url), "Remove");
  };
  byId("attached").replaceChildren(...urls.map(removable));
  const isBlind = models.find((model) => model.name === byId("chat-model").value)?.images === false;
  byId("chat-problem").textContent = urls.length && isBlind ? "This model cannot see. It will be told that an image was left out." : "";
}

const picture = (url) => element("img", { src: url, alt: "An image of yours" });

async function say() {
  const box = byId("message");
  const text = box.value;
  const shown = images;
  if (underWay || !(text.trim() || shown.length)) return;
  const parts = [...shown.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const history = messages;
  const asked = element("article", { className: "user" }, shown.map(picture), element("p", { className: "text" }, text));
  const reply = new Reply();
  history.push({ role: "user", content: parts });
  byId("turns").append(asked, reply.element);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  box.value = "";
  setImages([]);

  setUnderWay(new AbortController());
  try {
    await stream(history, reply, underWay.signal);
  } catch (error) {
    if (error.name === "AbortError") {
      reply.end("Stopped.");
    } else if (reply.hasBegun) {
      reply.end(`Cut short: ${error.message}`);
    } else {
      // It was refused, so it goes back into the box, and nothing is lost.
      history.pop();
      asked.remove();
      reply.element.remove();
      box.value = text + box.value;
      setImages([...shown, ...images]);
      byId("chat-problem").textContent = `Not sent: ${error.message}`;
    }
  }
  if (reply.hasBegun) history.push(reply.message);
  setUnderWay(null);
}

function setUnderWay(controller) {
  underWay = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("message").focus();
  byId("stop").hidden = !controller;
  byId("send").disabled = Boolean(controller);
  byId("turns").ariaBusy = Boolean(controller);
}

async function stream(history, reply, signal) {
  const body = { model: byId("chat-model").value, messages: history, stream: true, stream_options: { include_usage: true } };
  const headers = { "content-type": "application/json", "x-session-id": session };
  const response = await send("/v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    if (chunk.usage) return reply.finish(chunk.usage);
    reply.add(chunk.choices[0].delta);
  }
  throw new Error("the daemon hung up");
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

class Reply {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #started = performance.now();
  #firstTokenSeconds = 0;
  #reasoning = element("p", { className: "text" });
  #thought = element("details", { open: true, hidden: true }, element("summary", {}, "Reasoning"), this.#reasoning);
  #answer = element("p", { className: "text answer" });
  #footer = quiet("Waiting for the first token...");
  element = element("article", { className: "assistant" }, this.#thought, this.#answer, this.#footer);

  get hasBegun() {
    return Boolean(this.message.content || this.message.reasoning_content);
  }

  add({ content = "", reasoning_content: reasoning = "" }) {
    if (!content && !reasoning) return;
    this.#firstTokenSeconds ||= (performance.now() - this.#started) / 1000;
    this.message.content += content;
    this.message.reasoning_content += reasoning;
    following(() => {
      this.#reasoning.textContent = this.message.reasoning_content;
      this.#answer.textContent = this.message.content;
      this.#thought.hidden = !this.message.reasoning_content;
      this.#footer.textContent = "";
    });
  }

  finish(usage) {
    const reused = usage.prompt_tokens_details.cached_tokens;
    const prompt = `Reused ${count(reused)} of ${count(usage.prompt_tokens)} prompt tokens`;
    this.end(`${prompt}; first token after ${duration(this.#firstTokenSeconds)}; ${count(usage.completion_tokens)} generated.`);
  }

  end(note) {
    following(() => (this.#footer.textContent = note));
  }
}

// Keeps the log at its end through a change, unless the reader has scrolled up.
function following(change) {
  const log = byId("turns");
  const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
  change();
  if (wasAtTheEnd) log.scrollTop = log.scrollHeight;
}
