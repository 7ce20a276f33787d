// The entrance for anywidget, and the other half of widget.py.
import { mount } from "./app.js";
import { html } from "./dom.js";
import { Link } from "./link.js";
import { Store } from "./store.js";

const SELECTION_DELAY_MS = 80; // A drag reports to Python when it rests, not at every pixel.

// Reports each new choice, and once more when the scan has ended. The newest choice of any tab
// comes back as `selection`, and all tabs follow it. Reports are messages and not state, because
// a browser holds back changes of state while the kernel is busy, and later cells overtake them.
function shareSelection(model, store, link) {
  const versionOf = (report) => report && `${report.stamp} ${report.rows}`;
  const known = () => JSON.parse(model.get("selection"));
  let [stamp, chosen, timer] = [0, JSON.stringify(store.choices), undefined];
  let sent = versionOf({ stamp, rows: -1 });

  const report = () => {
    const choices = JSON.stringify(store.choices);
    if (choices !== chosen) [stamp, chosen] = [Math.max(Date.now(), stamp + 1), choices];
    const rows = link.isComplete ? link.rowsRead : -1;
    if ([sent, versionOf(known())].includes(versionOf({ stamp, rows }))) return;
    sent = versionOf({ stamp, rows });
    const numbers = store.hasSelection
      ? store.selected.map((trial) => trial.number).sort((a, b) => a - b)
      : null;
    link.send({
      kind: "selection",
      report: { stamp, rows, numbers, choices: JSON.parse(choices) },
    });
  };
  const follow = () => {
    const newest = known();
    if (!(newest?.stamp > stamp)) return;
    store.choose((choices) => choices.restore(newest.choices));
    [stamp, chosen] = [newest.stamp, JSON.stringify(store.choices)];
  };
  store.subscribe((change) => {
    if (change === "focus") return;
    clearTimeout(timer);
    timer = setTimeout(report, SELECTION_DELAY_MS);
  });
  model.on("change:selection", follow);
  follow();
  report();
}

export default () => {
  const store = new Store(); // One for all views of a result, so that they share a selection.
  return {
    initialize({ model }) {
      const link = new Link(model, store);
      shareSelection(model, store, link);
      return () => link.close();
    },
    render({ model, el }) {
      el.append(html("style", {}, model.get("style_sheet")));
      const unmount = mount(el, store, { followsSystemTheme: false });
      const rule = `.${model.get("fallback_class")} { display: none !important; }`;
      const hider = document.head.appendChild(html("style", {}, rule));
      return () => {
        hider.remove();
        unmount();
      };
    },
  };
};
