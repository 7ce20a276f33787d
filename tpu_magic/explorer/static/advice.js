// What to change in the next scan. Python works it out.
import { Copier } from "./copying.js";
import { html, panel, refill } from "./dom.js";

export class AdviceView {
  constructor(store) {
    this.store = store;
    const copier = new Copier();
    this.copy = copier.button("Copy next params", () => store.about.advice.next);
    this.list = html("div", { class: "tmx-findings" });
    this.code = html("pre", { class: "tmx-code" });
    this.next = html("details", {}, html("summary", {}, "Next params"), this.code);
    const tools = html("span", { class: "tmx-actions" }, this.copy);
    this.element = panel("advice", "Advice", tools, this.list, this.next, copier.element);
  }

  draw() {
    const { advice } = this.store.about;
    if (advice === this.advice) return;
    this.advice = advice;
    this.element.hidden = !advice.findings.length;
    this.copy.hidden = this.next.hidden = !advice.next?.text;
    this.code.textContent = advice.next?.text ?? "";
    refill(
      this.list,
      advice.findings.map(({ kind, message }) => [
        html("span", { class: `tmx-badge tmx-kind tmx-kind-${kind}` }, kind),
        html("span", { class: "tmx-finding" }, withCode(message)),
      ]),
    );
  }
}

// A message has its names and code between backticks.
export const withCode = (message) =>
  message.split(/`([^`]+)`/).map((text, index) => (index % 2 ? html("code", {}, text) : text));
