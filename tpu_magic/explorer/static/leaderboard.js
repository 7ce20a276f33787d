// The table of matching trials, a page at a time.
import { withCode } from "./advice.js";
import { ColumnChooser } from "./chooser.js";
import {
  BREAKS_COLUMN,
  ERROR_COLUMN,
  STATUS_COLUMN,
  TRIAL_COLUMN,
  compareCells,
} from "./columns.js";
import { button, byKey, html, panel, refill } from "./dom.js";
import { formatCount, formatSpread } from "./format.js";
import { breakable, distinctLabels } from "./names.js";
import { finalOrder } from "./ranking.js";
import { shadeOf } from "./theme.js";

const PAGE = 10;
const LONGEST_CELL = 26;

export class LeaderboardView {
  constructor(store) {
    this.store = store;
    this.page = 0;
    this.order = null; // `{ column, descending }`, or null for best first.
    this.chooser = new ColumnChooser(() => this.#turnTo(this.page));
    this.head = html("thead");
    this.body = html("tbody", { onpointerleave: () => store.hover(undefined) });
    this.constants = html("div", { class: "tmx-constants" });
    this.range = html("span", { class: "tmx-figure" });
    this.previous = button("‹", () => this.#turnTo(this.page - 1), {
      "aria-label": "Previous page",
    });
    this.next = button("›", () => this.#turnTo(this.page + 1), { "aria-label": "Next page" });
    this.element = panel(
      "leaderboard",
      "Leaderboard",
      [
        html("span", { class: "tmx-legend" }, this.range, this.previous, this.next),
        this.chooser.element,
      ],
      html("div", { class: "tmx-scroller" }, html("table", {}, this.head, this.body)),
      this.constants,
    );
  }

  draw(palette, changes) {
    if (changes.has("selection")) {
      this.palette = palette;
      this.#drawTable();
    }
    const { detailed, hovered } = this.store;
    for (const row of this.body.children) {
      row.classList.toggle("tmx-opened", row.dataset.trial === String(detailed?.number));
      row.classList.toggle("tmx-hovered", row.dataset.trial === String(hovered));
    }
  }

  #drawTable() {
    const { store } = this;
    const { brushes, filter } = store.choices;
    const conditions = JSON.stringify([[...brushes], filter]);
    if (conditions !== this.conditions) [this.conditions, this.page] = [conditions, 0];
    this.trials = this.#sorted();
    const lastPage = Math.max(0, Math.ceil(this.trials.length / PAGE) - 1);
    this.page = Math.min(Math.max(this.page, 0), lastPage);
    const first = this.page * PAGE;
    const trials = (this.onPage = this.trials.slice(first, first + PAGE));

    const metric = store.metrics.get(store.head.metric);
    const leading = store.about.confirmation ? store.confirmed : metric;
    const ahead = [TRIAL_COLUMN, leading, metric, store.head.constraints.length && BREAKS_COLUMN];
    if (trials.length && trials.every(({ error }) => error)) ahead.push(ERROR_COLUMN);
    const offered = [...new Set([...ahead, ...store.params.values(), ...store.columns])].filter(
      Boolean,
    );
    const columns = offered.filter((column) => this.#shows(column));
    this.texts = new Map(columns.map((column) => [column, textsOf(column, trials)]));
    const corner = html("th", { scope: "col", "aria-label": "Select" });
    refill(
      this.head,
      html(
        "tr",
        {},
        corner,
        columns.map((column) => this.#heading(column, leading)),
      ),
    );
    const nothing = store.trials.size
      ? "No trial matches the selection."
      : "No trial has finished yet.";
    refill(
      this.body,
      trials.map((trial, index) => this.#row(trial, first + index, columns, metric)),
      !trials.length &&
        html("tr", {}, html("td", { class: "tmx-empty", colspan: columns.length + 1 }, nothing)),
    );
    this.chooser.draw(offered.slice(1), columns);
    const total = formatCount(this.trials.length);
    this.range.textContent = trials.length
      ? `${first + 1}–${first + trials.length} of ${total}`
      : "";
    // A disabled button would lose the keyboard.
    this.previous.setAttribute("aria-disabled", this.page === 0);
    this.next.setAttribute("aria-disabled", this.page === lastPage);
    const folded = store.constants.filter((column) => !this.#shows(column));
    const pairs = folded.map(({ name, levels }) => `${name}=${[...levels.values()][0].label}`);
    this.constants.textContent = pairs.length ? `In every trial: ${pairs.join(", ")}` : "";
  }

  #shows(column) {
    const { chosen } = this.chooser;
    if (chosen.has(column.key)) return chosen.get(column.key);
    if (column.kind === "param") return this.store.varying.includes(column);
    if (column === this.store.confirmed) return true;
    if (column === BREAKS_COLUMN || column === ERROR_COLUMN)
      return this.onPage.some((trial) => column.cell(trial).label);
    if (this.store.head.constraints.some(([name]) => name === column.heading)) return true;
    if (column.kind === "metric")
      return column.name === this.store.head.metric || column.name.startsWith("val_");
    if (column === STATUS_COLUMN) return this.onPage.some((trial) => trial.status !== "completed");
    return column === TRIAL_COLUMN || (column.name === "duration" && this.store.varying.length < 5);
  }

  // Cells without a number stay last whichever way a column of numbers is sorted.
  #sorted() {
    if (!this.order) return finalOrder(this.store.matching);
    const { column, descending } = this.order;
    const pairs = this.store.matching.map((trial) => [column.cell(trial), trial]);
    const lateness = (cell) => (cell.number !== null ? 0 : cell.label ? 1 : 2);
    pairs.sort(
      ([a], [b]) => lateness(a) - lateness(b) || (descending ? -1 : 1) * compareCells(a, b),
    );
    return pairs.map(([, trial]) => trial);
  }

  #heading(column, leading) {
    const { maximizes, metric } = this.store.head;
    const order = this.order ?? { column: leading, descending: maximizes };
    const sorted = order.column === column;
    const isScore = column === leading || column.key === `metric:${metric}`;
    const sort = () => {
      const descending = sorted ? !order.descending : isScore && maximizes;
      this.order = column === leading && descending === maximizes ? null : { column, descending };
      this.#turnTo(0);
    };
    return html(
      "th",
      { scope: "col", "aria-sort": sorted && (order.descending ? "descending" : "ascending") },
      button(breakable(column.heading), sort, {
        class: "tmx-sort",
        title: column.heading,
        "data-key": column.key,
      }),
    );
  }

  #row(trial, index, columns, metric) {
    const { store } = this;
    const { number } = trial;
    const toggle = () => store.choose(({ ticks }) => ticks.delete(number) || ticks.add(number));
    const tick = html("input", {
      type: "checkbox",
      tabindex: -1,
      "aria-label": `Select trial ${number}`,
      checked: store.choices.ticks.has(number) && "",
      onchange: toggle,
    });
    const cells = columns.map((column) => {
      const { label } = column.cell(trial);
      const swatch = `background: ${this.palette.shades[shadeOf(trial, store)]}`;
      const spread = column === metric ? trial.spread.get(metric.name) : undefined;
      const kind =
        column === metric || column === store.confirmed
          ? "tmx-score"
          : column === STATUS_COLUMN && `tmx-${trial.status}`;
      return html(
        "td",
        { class: kind, title: label },
        column === ERROR_COLUMN ? withCode(label) : this.texts.get(column)[index % PAGE],
        Number.isFinite(spread) &&
          html("span", { class: "tmx-spread" }, ` ± ${formatSpread(spread)}`),
        column === metric && trial.stop && html("span", { class: "tmx-spread" }, ` ${trial.stop}`),
        column === metric && label && html("span", { class: "tmx-swatch", style: swatch }),
      );
    });
    const attributes = {
      tabindex: index % PAGE === 0 ? 0 : -1,
      "data-trial": number,
      "data-key": `trial:${number}`,
      onclick: (event) => event.target !== tick && store.open(number),
      onpointermove: () => store.hover(number),
      onkeydown: (event) => {
        const step = { ArrowDown: 1, ArrowUp: -1, PageDown: PAGE, PageUp: -PAGE, Enter: 0 }[
          event.key
        ];
        if (step === undefined && event.key !== " ") return;
        event.preventDefault();
        if (step === undefined) toggle();
        else this.#moveTo(index + step);
      },
    };
    return html("tr", attributes, html("td", {}, tick), cells);
  }

  #moveTo(index) {
    const target = Math.min(Math.max(index, 0), this.trials.length - 1);
    const { number } = this.trials[target];
    this.#turnTo(Math.floor(target / PAGE));
    byKey(this.body, `trial:${number}`)?.focus();
    this.store.open(number);
  }

  #turnTo(page) {
    this.page = page;
    this.#drawTable();
    this.draw(this.palette, new Set());
  }
}

function textsOf(column, trials) {
  const labels = trials.map((trial) => column.cell(trial).label);
  return column.kind === "param" ? distinctLabels(labels, LONGEST_CELL) : labels;
}
