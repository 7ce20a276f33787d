// The table of matching trials, a page at a time.
import { STATUS_COLUMN, TRIAL_COLUMN, compareCells } from "./columns.js";
import { button, byKey, html, panel, refill } from "./dom.js";
import { formatCount } from "./format.js";
import { shadeOf } from "./theme.js";

const PAGE = 10;

export class LeaderboardView {
  constructor(store) {
    this.store = store;
    this.page = 0;
    this.order = null; // `{ column, descending }`, or null for best first.
    this.chosen = new Map(); // The columns that the user turned on or off, by key.
    this.head = html("thead");
    this.body = html("tbody", { onpointerleave: () => store.hover(undefined) });
    this.menu = html("div", { class: "tmx-menu" });
    this.constants = html("div", { class: "tmx-constants" });
    this.range = html("span", { class: "tmx-figure" });
    this.previous = button("‹", () => this.#turnTo(this.page - 1), {
      "aria-label": "Previous page",
    });
    this.next = button("›", () => this.#turnTo(this.page + 1), { "aria-label": "Next page" });
    const chooser = html(
      "details",
      { class: "tmx-chooser" },
      html("summary", { class: "tmx-button" }, "Columns"),
      this.menu,
    );
    const close = (event) => {
      if (event.relatedTarget && !chooser.contains(event.relatedTarget)) chooser.open = false;
    };
    chooser.addEventListener("focusout", close);
    chooser.addEventListener("keydown", (event) => (chooser.open &&= event.key !== "Escape"));
    this.element = panel(
      "leaderboard",
      "Leaderboard",
      [html("span", { class: "tmx-legend" }, this.range, this.previous, this.next), chooser],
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
    const offered = [
      ...new Set([TRIAL_COLUMN, metric, ...store.params.values(), ...store.columns]),
    ].filter(Boolean);
    const columns = offered.filter((column) => this.#shows(column));
    const corner = html("th", { scope: "col", "aria-label": "Select" });
    refill(
      this.head,
      html(
        "tr",
        {},
        corner,
        columns.map((column) => this.#heading(column, metric)),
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
    refill(
      this.menu,
      offered.slice(1).map((column) => this.#option(column)),
    );
    const total = formatCount(this.trials.length);
    this.range.textContent = trials.length
      ? `${first + 1}–${first + trials.length} of ${total}`
      : "";
    this.previous.disabled = this.page === 0;
    this.next.disabled = this.page === lastPage;
    const folded = store.constants.filter((column) => !this.#shows(column));
    const pairs = folded.map(({ name, levels }) => `${name}=${[...levels.values()][0].label}`);
    this.constants.textContent = pairs.length ? `In every trial: ${pairs.join(", ")}` : "";
  }

  #shows(column) {
    if (this.chosen.has(column.key)) return this.chosen.get(column.key);
    if (column.kind === "param") return column.levels.size > 1;
    if (column.kind === "metric")
      return column.name === this.store.head.metric || column.name.startsWith("val_");
    if (column === STATUS_COLUMN) return this.onPage.some((trial) => trial.status !== "completed");
    return column === TRIAL_COLUMN || (column.name === "duration" && this.store.varying.length < 5);
  }

  // Cells without a number stay last whichever way a column of numbers is sorted.
  #sorted() {
    if (!this.order) return this.store.matching;
    const { column, descending } = this.order;
    const pairs = this.store.matching.map((trial) => [column.cell(trial), trial]);
    const lateness = (cell) => (cell.number !== null ? 0 : cell.label ? 1 : 2);
    pairs.sort(
      ([a], [b]) => lateness(a) - lateness(b) || (descending ? -1 : 1) * compareCells(a, b),
    );
    return pairs.map(([, trial]) => trial);
  }

  #heading(column, metric) {
    const bestFirst = { column: metric, descending: this.store.head.maximizes };
    const order = this.order ?? bestFirst;
    const sorted = order.column === column;
    const sort = () => {
      const next = {
        column,
        descending: sorted ? !order.descending : column === metric && bestFirst.descending,
      };
      this.order = next.column === metric && next.descending === bestFirst.descending ? null : next;
      this.#turnTo(0);
    };
    return html(
      "th",
      { scope: "col", "aria-sort": sorted && (order.descending ? "descending" : "ascending") },
      button(column.heading, sort, {
        class: "tmx-sort tmx-clipped",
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
      const kind =
        column === metric ? "tmx-score" : column === STATUS_COLUMN && `tmx-${trial.status}`;
      return html(
        "td",
        { class: kind, title: label },
        label,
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

  #option(column) {
    const box = html("input", {
      type: "checkbox",
      "data-key": column.key,
      checked: this.#shows(column) && "",
      onchange: () => {
        this.chosen.set(column.key, box.checked);
        this.#turnTo(this.page);
      },
    });
    return html("label", {}, box, html("span", { class: "tmx-clipped" }, column.heading));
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
