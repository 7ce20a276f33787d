// The ranking of the parameters, which Python computes.
import { html, panel, refill } from "./dom.js";
import { breakable } from "./names.js";

export class ImportanceView {
  constructor(store) {
    this.store = store;
    this.body = html("div");
    this.element = panel("importance", "Parameter importance", null, this.body);
  }

  draw(_palette, changes) {
    if (!changes.has("trials")) return;
    const { shares, note } = this.store.importance;
    const bar = ([name, share]) => [
      html("span", {}, breakable(name)),
      html("span", { class: "tmx-track" }, html("span", { style: `width: ${100 * share}%` })),
      html("span", { class: "tmx-figure" }, `${Math.round(100 * share)}%`),
    ];
    refill(
      this.body,
      html("div", { class: "tmx-shares" }, shares.map(bar)),
      html("div", { class: "tmx-note" }, note),
    );
  }
}
