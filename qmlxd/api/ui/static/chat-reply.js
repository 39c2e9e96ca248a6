// One reply in the chat's log: its folded reasoning, its answer, and which model wrote it how fast.

import { following } from "./chat-scroll.js";
import { count, duration, element, quiet } from "./dom.js";
import { Markdown, copyButton } from "./markdown.js";
import { plural, speed } from "./words.js";

const MIN_SECONDS_FOR_A_SPEED = 0.2; // tokens arrive in batches, so a shorter time says little

const now = () => performance.now() / 1000;

export class Reply {
  message = { role: "assistant", content: "", reasoning_content: "" };
  hasBegun = false;
  #model;
  #finishReason = null;
  #sentAt = now();
  #firstTokenAt = null;
  #name = element("strong");
  #summary = element("summary", {}, "Reasoning");
  #reasoningText = new Text();
  #reasoning = element("details", { hidden: true }, this.#summary, element("p", { className: "text", dir: "auto" }, this.#reasoningText));
  #answer = new Markdown(following);
  #footer = element("footer", {}, element("p", { className: "quiet waiting" }, "Waiting for the first token"));
  element = element("article", { className: "assistant" }, this.#name, this.#reasoning, this.#answer.element, this.#footer);

  constructor(model) {
    this.#model = model;
    this.#name.textContent = model.name ?? "";
  }

  add({ model, choices: [{ delta, finish_reason: finishReason }] }) {
    const { content = "", reasoning_content: reasoning = "" } = delta;
    this.#finishReason ??= finishReason;
    if (!content && !reasoning && !finishReason) return;
    if (!this.hasBegun) this.#begin(model);
    if (reasoning) this.#addReasoning(reasoning);
    if (content) this.#addContent(content);
  }

  finish(usage) {
    this.#end(this.#problem(usage), this.#figures(usage));
  }

  cutShort(why) {
    this.#end(why);
  }

  showNote(...note) {
    following(() => this.#footer.replaceChildren(quiet(...note)));
  }

  #begin(name) {
    this.hasBegun = true;
    this.#firstTokenAt = now();
    following(() => {
      this.#name.textContent = name;
      this.#footer.replaceChildren();
    });
  }

  #addReasoning(text) {
    this.message.reasoning_content += text;
    following(() => {
      this.#reasoning.hidden = false;
      this.#summary.className = "waiting";
      this.#reasoningText.appendData(text);
    });
  }

  #addContent(text) {
    this.message.content += text;
    this.#endReasoning();
    this.#answer.add(text);
  }

  #endReasoning() {
    if (!this.#summary.className) return;
    this.#summary.className = "";
    this.#summary.textContent = `Reasoned for ${duration(now() - this.#firstTokenAt)}`;
  }

  #problem(usage) {
    if (this.#finishReason !== "length") return this.message.content ? null : "The model gave no answer.";
    const { context } = this.#model;
    // The chat sets no limit of its own, so only the loop guard ends a reply sooner.
    if (usage.total_tokens < context) return "Cut short: the model was repeating itself.";
    return `Cut short at the context's limit of ${count(usage.total_tokens)} tokens. Start a new chat.`;
  }

  #figures({ completion_tokens: generated, prompt_tokens: prompt, prompt_tokens_details: { cached_tokens: reused } }) {
    const seconds = now() - this.#firstTokenAt;
    const hasSpeed = seconds >= MIN_SECONDS_FOR_A_SPEED;
    const pace = hasSpeed ? `at ${speed((generated - 1) / seconds)} tok/s` : `in ${duration(seconds)}`;
    const wait = duration(this.#firstTokenAt - this.#sentAt);
    return [
      `${plural(generated, "token")} ${pace}, after ${wait}`,
      element("br"),
      `Reused ${count(reused)} of ${count(prompt)} prompt tokens`,
    ];
  }

  // The footer waits for the last of the answer, so that a reply which looks finished is.
  async #end(problem, figures) {
    this.#endReasoning();
    await this.#answer.whenShown();
    const { content } = this.message;
    const parts = [
      problem && element("p", { className: "warning" }, problem),
      figures && quiet(...figures),
      content && copyButton("Copy the reply", () => content),
    ];
    following(() => this.#footer.replaceChildren(...parts.filter(Boolean)));
  }
}
