// The text of the model function, folded away.
import { html } from "./dom.js";

export class SourceView {
  constructor(store) {
    this.store = store;
    this.code = html("pre", { class: "tmx-code" });
    const title = html("summary", { class: "tmx-panel-title" }, "Model function");
    this.element = html("details", { class: "tmx-panel tmx-source" }, title, this.code);
  }

  draw() {
    const source = this.store.about.source ?? "";
    this.element.hidden = !source;
    if (this.code.textContent !== source) this.code.textContent = source;
  }
}
