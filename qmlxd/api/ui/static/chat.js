// A chat through /v1/chat/completions, as any other client would have it.

import { Attachments, picture } from "./chat-images.js";
import { chosenModel, keepModel, startModels } from "./chat-models.js";
import { Reply } from "./chat-reply.js";
import { goToTheEnd } from "./chat-scroll.js";
import { send } from "./daemon.js";
import { byId, element } from "./dom.js";
import { keyField, showKeyField } from "./key.js";

export { offerCards, offerModels } from "./chat-models.js";

const IME_KEY_CODE = 229;

const attachments = new Attachments({ onChange: showWarning, onProblem: showProblem });
let chat = newChat();

function newChat() {
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return {
    session: `page-${random.toString(16)}`,
    messages: [], // with each reply exactly as the model wrote it, so that the next turn is warm
    hasImages: false,
    underWay: null, // the AbortController of the turn
  };
}

export function startChat() {
  startModels({ onChange: showWarning });
  attachments.start();
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    byId("message").focus(); // Safari gives a clicked button no focus, and Esc would reach nothing
    say();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    event.preventDefault();
    say();
  });
  byId("message").addEventListener("input", fitBox);
  byId("chat").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event)) chat.underWay?.abort();
  });
  byId("stop").addEventListener("click", (event) => {
    if (event.detail < 2) chat.underWay?.abort(); // it takes the place of Send in the middle of a double click
  });
  byId("new-chat").addEventListener("click", startAnew);
  keyField.addEventListener("accepted", () => {
    showProblem("");
    byId("message").focus({ preventScroll: true });
  });
}

// Safari ends a composition before the keydown of the key that ends it, and marks that key only by its code.
const isComposing = (event) => event.isComposing || event.keyCode === IME_KEY_CODE;

function startAnew() {
  chat.underWay?.abort();
  chat = newChat();
  byId("turns").replaceChildren();
  showProblem("");
  showWarning();
  showButtons();
  byId("message").focus();
}

// The box

function takeDraft() {
  const draft = { text: byId("message").value, images: attachments.take() };
  byId("message").value = "";
  fitBox();
  return draft;
}

// What has been typed since stays, after it.
function restoreDraft({ text, images }) {
  const box = byId("message");
  box.value = [text, box.value].filter(Boolean).join("\n");
  attachments.restore(images);
  fitBox();
  box.focus({ preventScroll: true });
}

function fitBox() {
  const box = byId("message");
  const borders = box.offsetHeight - box.clientHeight;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + borders}px`;
}

function showProblem(problem) {
  byId("chat-problem").textContent = problem;
}

function showWarning() {
  const { name, isBlind } = chosenModel();
  const losesImages = isBlind && (attachments.count > 0 || chat.hasImages);
  byId("chat-warning").textContent = losesImages ? `${name} cannot see. It gets a note in place of each image.` : "";
}

function showButtons() {
  const isBusy = Boolean(chat.underWay);
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("message").focus();
  byId("stop").hidden = !isBusy;
  byId("send").hidden = isBusy;
  byId("turns").ariaBusy = isBusy;
}

// A turn

async function say() {
  if (!(await attachments.whenTried())) return; // one was refused, so the message is not what the user meant
  if (chat.underWay || !(byId("message").value.trim() || attachments.count)) return;
  keepModel();
  showProblem("");
  const turn = takeTurn(chat, takeDraft(), chosenModel());
  showButtons();
  await turn;
  showButtons();
  showWarning();
}

// The chat gains the message only together with a reply, whole or in part. A new chat may begin meanwhile.
async function takeTurn(ownChat, draft, model) {
  const message = messageOf(draft);
  const bubble = bubbleOf(draft, model);
  const reply = new Reply(model);
  byId("turns").append(bubble, reply.element);
  goToTheEnd();
  ownChat.underWay = new AbortController();
  const { signal } = ownChat.underWay;
  try {
    await stream({ model: model.name, messages: [...ownChat.messages, message] }, ownChat.session, reply, signal);
  } catch (error) {
    if (reply.hasBegun) reply.cutShort(signal.aborted ? "Stopped." : `Cut short: ${reasonOf(error)}`);
    else if (signal.aborted) takeBack(draft, bubble, reply);
    else refuse(draft, bubble, reply, error);
  }
  if (reply.hasBegun) {
    ownChat.messages.push(message, reply.message);
    ownChat.hasImages ||= draft.images.length > 0;
  }
  ownChat.underWay = null;
}

function messageOf({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: parts };
}

function bubbleOf({ text, images }, model) {
  const isUnseen = images.length > 0 && model.isBlind;
  return element(
    "article",
    { className: "user" },
    images.map(picture),
    text && element("p", { className: "text", dir: "auto" }, text),
    isUnseen && element("p", { className: "warning" }, `Not seen: ${model.name} cannot see images.`),
  );
}

// It does not return to the box by itself, where it would go out again with whatever is typed next.
function takeBack(draft, bubble, reply) {
  const edit = () => {
    bubble.remove();
    reply.element.remove();
    restoreDraft(draft);
  };
  bubble.classList.add("taken-back");
  reply.showNote("Stopped. The message is taken back. ", element("button", { type: "button", className: "link", onclick: edit }, "Edit it"));
}

function refuse(draft, bubble, reply, error) {
  bubble.remove();
  reply.element.remove();
  restoreDraft(draft);
  if (error.status === 401) {
    showProblem("Not sent: enter the API key in the field at the top of the page.");
    showKeyField(true);
    byId("key").focus();
  } else {
    showProblem(`Not sent: ${reasonOf(error)}`);
  }
}

// A lost connection is a TypeError, which each browser words in its own way.
const reasonOf = (error) => (error instanceof TypeError ? "the daemon does not answer" : error.message);

async function stream(request, session, reply, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const headers = { "content-type": "application/json", "x-session-id": session };
  const response = await send("/v1/chat/completions", { method: "POST", headers, body, signal });
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    if (chunk.usage) return reply.finish(chunk.usage);
    reply.add(chunk);
  }
  throw new Error("the daemon hung up");
}

async function* chunksOf(response) {
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + decoder.decode(read.value, { stream: true })).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}
