// Where the scan runs, how far it is, and what leads.
import { html, refill } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const OUTCOMES = ["completed", "pruned", "diverged", "failed"];

export class HeaderView {
  constructor(store) {
    this.store = store;
    this.element = html("div", { class: "tmx-header" });
  }

  draw(_palette, changes) {
    if (!changes.has("progress")) return;
    const { head, trials, best } = this.store;
    const counts = new Map(OUTCOMES.map((status) => [status, 0]));
    for (const { status } of trials.values()) counts.set(status, counts.get(status) + 1);
    const setbacks = [...counts].slice(1).filter(([, count]) => count);
    const total = Math.max(head.planned ?? 0, trials.size, 1);
    const goal = head.direction ? `${head.maximizes ? "highest" : "lowest"} wins` : "";
    const chips = [head.device, head.backend].filter(Boolean);
    refill(
      this.element,
      html(
        "div",
        { class: "tmx-identity" },
        html(
          "div",
          { class: "tmx-name" },
          html("span", { title: head.path }, head.name),
          chips.map((text) => html("span", { class: "tmx-badge" }, text)),
        ),
        html("div", { class: "tmx-hint" }, head.extent),
        head.note && html("div", { class: "tmx-hint" }, head.note),
      ),
      html(
        "div",
        { class: "tmx-stats" },
        stat(
          "done",
          "Trials done",
          formatCount(trials.size) +
            (head.planned == null ? "" : ` / ${formatCount(head.planned)}`),
          setbacks.map(([status, count]) => `${formatCount(count)} ${status}`).join(", ") ||
            "0 failed",
        ),
        !head.finished && stat("left", "Time left", head.left ?? "–", this.#activity()),
        stat("time", "Training time", head.training, `${head.compiling} compiling`),
        stat(
          "winner",
          `Best ${head.metric ?? "score"}`,
          best ? formatNumber(best.score) : "–",
          [best && `trial ${best.number}`, goal].filter(Boolean).join(", "),
        ),
      ),
      html(
        "div",
        {
          class: "tmx-progress",
          role: "progressbar",
          "aria-label": "Trials done",
          "aria-valuenow": trials.size,
          "aria-valuemax": total,
        },
        [...counts].map(([status, count]) =>
          html("span", { class: `tmx-${status}`, style: `width: ${(100 * count) / total}%` }),
        ),
      ),
    );
  }

  #activity() {
    const running = [...this.store.running.values()];
    if (running.length !== 1)
      return running.length ? `${running.length} trials running` : "running";
    const [{ number, epochs }] = running;
    return `trial ${number}, ${epochs ? `epoch ${epochs}` : "starting"}`;
  }
}

function stat(name, label, value, remark) {
  return html(
    "div",
    { class: `tmx-stat tmx-stat-${name}` },
    html("div", { class: "tmx-hint tmx-clipped" }, label),
    html("div", { class: "tmx-value" }, value),
    html("div", { class: "tmx-hint" }, remark),
  );
}
