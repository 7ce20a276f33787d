// The filter, the size of the selection, and the buttons that take results away.
import { button, html } from "./dom.js";
import { bestParamsSource, regionSource, selectionCsv } from "./exports.js";
import { counted, formatCount } from "./format.js";

const FILTER_HELP = "Words and comparisons, all of which must hold: relu lr<0.01 status!=failed";

export class ToolbarView {
  constructor(store) {
    this.store = store;
    this.filter = html("input", {
      type: "search",
      class: "tmx-filter",
      placeholder: "Filter: relu val_loss<0.2",
      title: FILTER_HELP,
      "aria-label": "Filter trials",
      spellcheck: "false",
      oninput: () => store.choose((choices) => (choices.filter = this.filter.value)),
    });
    this.count = html("span", { class: "tmx-count", role: "status" });
    this.complaint = html("span", { class: "tmx-complaint" });
    this.clear = button("Clear", () => store.choose((choices) => choices.clear()));
    this.copyBest = this.#copyButton("Copy best params", bestParamsSource);
    this.copyRegion = this.#copyButton("Copy region as params", regionSource);
    this.download = button("Download CSV", () => this.#download());
    this.byHand = html("textarea", {
      class: "tmx-by-hand",
      readonly: "",
      rows: 6,
      hidden: "",
      "aria-label": "Text to copy",
    });
    this.byHand.addEventListener("blur", () => (this.byHand.hidden = true));
    const actions = html(
      "span",
      { class: "tmx-actions" },
      this.copyBest,
      this.copyRegion,
      this.download,
    );
    this.element = html(
      "div",
      { class: "tmx-toolbar" },
      this.filter,
      this.count,
      this.clear,
      this.complaint,
      actions,
      this.byHand,
    );
  }

  draw(_palette, changes) {
    if (!changes.has("selection")) return;
    const { best, choices, columns, hasSelection, selected, trials } = this.store;
    if (this.filter.value !== choices.filter) this.filter.value = choices.filter;
    const count = hasSelection
      ? `${formatCount(selected.length)} of ${counted(trials.size, "trial")} selected`
      : "";
    if (this.count.textContent !== count) this.count.textContent = count;
    this.complaint.textContent = trials.size && !selected.length ? choices.complaint(columns) : "";
    this.clear.hidden = !hasSelection;
    this.copyBest.disabled = !best;
    this.copyRegion.disabled = this.download.disabled = !selected.length;
  }

  #copyButton(label, sourceOf) {
    const element = button(label, async () => {
      if (!(await this.#copy(sourceOf(this.store)))) return;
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
      Object.assign(this.byHand, { value: text, hidden: false });
      this.byHand.focus();
      this.byHand.select();
      return (this.byHand.hidden = document.execCommand("copy"));
    }
  }

  #download() {
    // The byte order mark tells Excel that the text is UTF-8.
    const url = URL.createObjectURL(
      new Blob(["\ufeff", selectionCsv(this.store)], { type: "text/csv" }),
    );
    html("a", { href: url, download: `${this.store.head.name}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  }
}
