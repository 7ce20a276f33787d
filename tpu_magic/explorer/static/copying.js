// A button that copies Python text, and says "Copied" only of text that runs.
import { button, html } from "./dom.js";

export class Copier {
  // `element` is where text that cannot be copied as it is goes on show.
  constructor() {
    this.reason = html("div", { class: "tmx-complaint-of-copy", role: "alert" });
    this.text = html("textarea", { class: "tmx-by-hand", rows: 6, "aria-label": "Text to copy" });
    const close = button("Close", () => this.#close());
    this.element = html("div", { class: "tmx-copier", hidden: "" }, this.reason, close, this.text);
  }

  // `sourceOf()` gives the `text`, and the `gaps` in it: values that it only describes.
  button(label, sourceOf) {
    const element = button(label, async () => {
      this.opener = element;
      const { text, gaps } = sourceOf();
      if (gaps.length) return this.#show(text, unwritable([...new Set(gaps)]));
      if (!(await this.#copy(text))) return;
      this.#close();
      element.style.minWidth = `${element.offsetWidth}px`;
      element.textContent = "Copied";
      setTimeout(() => (element.textContent = label), 1200);
    });
    return element;
  }

  // Plain HTTP and sandboxed frames have no clipboard API. If the old way fails too, the text
  // stays on show, selected, for the user to copy.
  async #copy(text) {
    try {
      await navigator.clipboard.writeText(text);
      return true;
    } catch {
      this.#show(text, "This page may not use the clipboard. Copy the text by hand.");
      return document.execCommand("copy");
    }
  }

  #show(text, reason) {
    [this.text.value, this.reason.textContent, this.element.hidden] = [text, reason, false];
    this.text.focus();
    this.text.select();
  }

  #close() {
    this.element.hidden = true;
    this.opener.focus();
  }
}

const unwritable = (gaps) =>
  `Not copied: no Python text can make ${gaps.slice(0, 3).join(", ")} again. ` +
  "Copy the text below, and put your own code in its place.";
