// The filter, the size of the selection, and the buttons that take results away.
import { Copier } from "./copying.js";
import { button, html } from "./dom.js";
import { bestParamsSource, selectionCsv } from "./exports.js";
import { firstExplanation } from "./filter.js";
import { counted, formatCount } from "./format.js";
import { regionSource } from "./region.js";

const FILTER_HELP =
  "Words and comparisons, joined by “and” or “or”: relu units=32,64 (lr<0.01 or no score)";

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
    this.complaint = html("span", { class: "tmx-complaint", role: "status" });
    this.clear = button("Clear", () => {
      store.choose((choices) => choices.clear());
      this.filter.focus(); // The button is about to go, and would take the keyboard with it.
    });
    const copier = new Copier();
    this.copyBest = copier.button("Copy best params", () => bestParamsSource(store));
    this.copyRegion = copier.button("Copy region as params", () => regionSource(store));
    this.download = button("Download CSV", () => this.#download());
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
      copier.element,
    );
  }

  draw(_palette, changes) {
    if (!changes.has("selection")) return;
    const { best, choices, hasSelection, selected, trials } = this.store;
    if (this.filter.value !== choices.filter) this.filter.value = choices.filter;
    const count = hasSelection
      ? `${formatCount(selected.length)} of ${counted(trials.size, "trial")} selected`
      : "";
    if (this.count.textContent !== count) this.count.textContent = count;
    this.complaint.textContent = this.#complaint();
    this.clear.hidden = !hasSelection;
    this.copyBest.disabled = !best;
    this.copyRegion.disabled = this.download.disabled = !selected.length;
  }

  #complaint() {
    const { choices, conditions, ranked, selected } = this.store;
    const hidden = choices.ticks.size && choices.ticks.size - selected.length;
    const ticks = hidden
      ? `The filter or a brush leaves out ${counted(hidden, "ticked trial")}.`
      : "";
    return ranked.length ? firstExplanation(conditions, ranked) || ticks : "";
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
