// Reads the kernel's pages into the store, asks for those that were lost, and says when the view
// may be out of date. A busy kernel answers only when its cell has ended.
import { replaceSummary, watchKernel } from "./jupyterlab.js";

const CHECK_MS = 5_000;
const ASK_AFTER_MS = 15_000;
const DOUBT_AFTER_MS = 60_000;

export class Link {
  constructor(model, store) {
    Object.assign(this, { model, store });
    this.pagesRead = 0;
    this.rowsRead = 0; // Counted up to the first one that is missing.
    this.lacksRows = false;
    this.hasAsked = false;
    this.kernel = "connected";
    model.on("change:page_count", () => this.#read());
    model.on("change:is_replaced", () => this.#check());
    this.unwatch = watchKernel(model, (state) => this.#note(state));
    this.timer = setInterval(() => this.#check(), CHECK_MS);
    this.#read();
  }

  // Whether the store has the whole of a scan that has ended.
  get isComplete() {
    return this.store.head.finished && !this.lacksRows;
  }

  send(request) {
    if (this.kernel !== "gone") this.model.send(request);
  }

  close() {
    clearInterval(this.timer);
    this.unwatch();
  }

  #read() {
    const { model, store } = this;
    const pages = [];
    let hasGap = false;
    const firstPage = model.get("first_page");
    this.pagesRead = Math.max(this.pagesRead, firstPage);
    for (; this.pagesRead < model.get("page_count"); this.pagesRead++) {
      const page = JSON.parse(model.get(`page_${this.pagesRead - firstPage}`) || "null");
      // Where a page was lost, its key is empty or still holds an older one.
      if (page?.number !== this.pagesRead) {
        hasGap = true;
        continue;
      }
      // Reading a row again would redraw its details, under a reader who is scrolling them.
      pages.push({ ...page, rows: page.rows.slice(Math.max(0, this.rowsRead - page.first)) });
      this.lacksRows = page.first > this.rowsRead;
      if (this.lacksRows) continue;
      this.rowsRead = page.first + page.rows.length;
      if (page.about) hasGap = this.hasAsked = false; // It starts afresh, so nothing is missing.
    }
    this.heardAt = Date.now();
    store.read(pages);
    if (hasGap || this.lacksRows) this.#askAgain();
    if (pages.at(-1)?.summary) replaceSummary(model, pages.at(-1).summary);
    if (pages.at(-1)?.importance_due) this.send({ kind: "rank" });
    this.#check();
  }

  #askAgain() {
    if (!this.hasAsked) this.send({ kind: "catch up", rows: this.rowsRead });
    this.hasAsked = true;
  }

  #note(state) {
    if (this.kernel === "gone") return;
    this.kernel = state;
    if (state === "connected" && !this.isComplete) {
      this.hasAsked = false; // The answer may have been lost too.
      this.#askAgain();
    }
    this.#check();
  }

  #check() {
    const silence = Date.now() - this.heardAt;
    if (!this.isComplete && silence > ASK_AFTER_MS) this.#askAgain();
    this.store.doubt(this.#staleness(silence), this.kernel === "gone");
  }

  #staleness(silence) {
    if (this.model.get("is_replaced"))
      return "Out of date: a newer scan has replaced this one. Display the new result to see it.";
    if (this.isComplete) return "";
    if (this.kernel === "gone")
      return "Out of date: the kernel ended during the scan. Run the cell again to go on.";
    if (this.kernel === "offline") return "Out of date: the connection to the kernel is down.";
    if (this.lacksRows)
      return "Out of date: trials were missed while the connection was down, so another may lead. They arrive when the cell ends.";
    if (silence < DOUBT_AFTER_MS) return "";
    const minutes = Math.floor(silence / 60_000);
    return `No news for ${minutes} min. Either an epoch takes that long, or the kernel is gone.`;
  }
}
