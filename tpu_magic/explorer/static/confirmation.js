// The finalists' scores on fresh seeds and splits, as intervals on one scale.
import { html, panel, refill } from "./dom.js";
import { scoreScale } from "./score-scale.js";

const OVERLAP = "All ran on the same splits, so one can be worse though intervals overlap.";

export class ConfirmationView {
  constructor(store) {
    this.store = store;
    this.caption = html("span", { class: "tmx-hint" });
    this.verdict = html("div", { class: "tmx-verdict" });
    this.lines = html("div", {
      class: "tmx-finalists",
      onpointerleave: () => store.hover(undefined),
    });
    this.note = html("div", { class: "tmx-note" }, OVERLAP);
    this.element = panel(
      "confirmation",
      "Confirmation",
      this.caption,
      this.verdict,
      this.lines,
      this.note,
    );
  }

  draw(_palette, changes) {
    const { about, finalists, head, highlighted } = this.store;
    this.element.hidden = !about.confirmation;
    if (!about.confirmation) return;
    if (changes.has("trials")) {
      this.caption.textContent = `${head.metric} when run afresh, with 95% intervals`;
      this.verdict.textContent = about.confirmation.summary;
      const [best, ...others] = finalists.map(({ finalist }) => finalist);
      this.note.hidden = !others.some(
        ({ tied, low, high }) => !tied && low <= best.high && high >= best.low,
      );
      const ends = finalists.flatMap(({ finalist }) => [
        finalist.low,
        finalist.mean,
        finalist.high,
      ]);
      const scale = scoreScale(ends, head.maximizes, { pad: 0.03, linear: true });
      refill(
        this.lines,
        finalists.map((trial) => this.#line(trial, (value) => `${100 * scale.place(value)}%`)),
      );
    }
    for (const line of this.lines.children)
      line.classList.toggle("tmx-hovered", line.dataset.key === String(highlighted?.number));
  }

  #line({ number, finalist }, percent) {
    const { store } = this;
    const { mean, low, high, holds, tied, place, evaluations } = finalist;
    const write = (value) => store.format(store.head.metric, value);
    const standing = !holds ? "failed" : place === 0 ? "wins" : tied ? "tied" : "worse";
    const mark = (kind, style) => html("span", { class: `tmx-${kind}`, style });
    const hasInterval = Number.isFinite(high - low);
    const attributes = {
      type: "button",
      class: `tmx-finalist tmx-finalist-${standing}`,
      title: `${evaluations} evaluations`,
      "data-key": number,
      onclick: () => store.open(number),
      onpointermove: () => store.hover(number),
    };
    return html(
      "button",
      attributes,
      html("span", {}, `trial ${number}`),
      html(
        "span",
        { class: "tmx-strip" },
        holds && [
          mark("datum", `left: ${percent(store.finalists[0].finalist.mean)}`),
          hasInterval &&
            mark("interval", `left: ${percent(low)}; right: calc(100% - ${percent(high)})`),
          mark("dot", `left: ${percent(mean)}`),
        ],
      ),
      html("span", { class: "tmx-score" }, holds && write(mean)),
      html("span", { class: "tmx-hint" }, hasInterval && `${write(low)} to ${write(high)}`),
      html("span", { class: "tmx-standing" }, standing),
    );
  }
}
