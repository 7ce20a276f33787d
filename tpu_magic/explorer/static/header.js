// Where the scan runs, how far it is, and what leads.
import { withCode } from "./advice.js";
import { html, refill } from "./dom.js";
import { counted, formatCount, formatSpread } from "./format.js";

const OUTCOMES = ["completed", "pruned", "diverged", "failed"];

export class HeaderView {
  constructor(store) {
    this.store = store;
    this.element = html("div", { class: "tmx-header" });
  }

  draw(_palette, changes) {
    if (!changes.has("progress")) return;
    const { head, trials, scored, staleness, isLive } = this.store;
    const counts = new Map(OUTCOMES.map((status) => [status, 0]));
    for (const { status } of trials.values()) counts.set(status, counts.get(status) + 1);
    const unscored = head.metric ? counts.get("completed") - scored : 0;
    const setbacks = [...counts, ["without a score", unscored]]
      .slice(1)
      .filter(([, count]) => count);
    // Work on trials that have not ended fills the bar as completed trials do.
    const filled = 100 * head.share;
    const each = Math.min(filled / (trials.size || 1), 100 / (head.planned || 1));
    const widths = [...counts].slice(1).map(([status, count]) => [status, count * each]);
    widths.unshift(["completed", widths.reduce((rest, [, width]) => rest - width, filled)]);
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
        html("div", { class: "tmx-hint" }, [head.extent, head.date].filter(Boolean).join("; ")),
        head.remarks.map((remark) => html("div", { class: "tmx-hint" }, withCode(remark))),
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
        isLive && stat("left", "Time left", head.left ?? "–", this.#activity()),
        // These are sums over the trials that have ended.
        trials.size > 0 && stat("time", "Training time", head.training, `${head.compiling} compiling`),
        this.#winner(),
      ),
      html(
        "div",
        {
          class: "tmx-progress",
          role: "progressbar",
          "aria-label": "Work done",
          "aria-valuenow": Math.round(filled),
        },
        widths.map(([status, width]) =>
          html("span", { class: `tmx-${status}`, style: `width: ${width}%` }),
        ),
      ),
      [staleness, head.ending].map(
        (text) => text && html("div", { class: "tmx-alert" }, withCode(text)),
      ),
    );
  }

  #winner() {
    const { head, best, about } = this.store;
    const confirmed = best?.finalist?.holds && about.confirmation.confirms;
    const spread = confirmed ? undefined : best?.spread.get(head.metric);
    const provided = head.constraints.map(([, text]) => text).join(" and ");
    const goal =
      head.direction &&
      `${head.maximizes ? "highest" : "lowest"} wins${provided && ` if ${provided}`}`;
    return stat(
      "winner",
      `${confirmed ? "Confirmed" : "Best"} ${head.metric ?? "score"}`,
      [
        best ? this.store.format(head.metric, confirmed ? best.finalist.mean : best.score) : "–",
        Number.isFinite(spread) &&
          html("span", { class: "tmx-spread" }, ` ± ${formatSpread(spread)}`),
      ],
      [best && `trial ${best.number}`, goal].filter(Boolean).join(", "),
    );
  }

  #activity() {
    const { activity, searches } = this.store.head;
    const running = [...this.store.running.values()];
    if (!searches || !running.length) return activity;
    if (running.length > 1) return `${activity} ${running.length} trials`;
    const [{ number, epochs, evaluations, done }] = running;
    const which =
      evaluations.size > 1
        ? counted(evaluations.size, "evaluation")
        : done && `evaluation ${done + 1}`;
    return [`${activity} trial ${number}`, which, epochs && `epoch ${epochs}`]
      .filter(Boolean)
      .join(", ");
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
