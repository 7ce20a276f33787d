// The entrance for anywidget, and the other half of widget.py.
import { mount } from "./app.js";
import { html } from "./dom.js";
import { Store } from "./store.js";

const SELECTION_DELAY_MS = 80; // A drag reports to Python when it rests, not at every pixel.

function receivePages(model, store) {
  let pagesRead = 0;
  const readNews = () => {
    const pages = [];
    for (; pagesRead < model.get("page_count"); pagesRead++) {
      const page = model.get(`page_${pagesRead}`);
      if (page) pages.push(JSON.parse(page));
    }
    store.read(pages);
    if (pages.length && store.importance.due) model.send("rank");
  };
  model.on("change:page_count", readNews);
  readNews();
}

function reportSelection(model, store) {
  let timer;
  const report = () => {
    const numbers = store.selected.map((trial) => trial.number).sort((a, b) => a - b);
    const selection = store.hasSelection ? { numbers, choices: store.choices.toJSON() } : null;
    const text = JSON.stringify(selection);
    if (text === model.get("selection")) return;
    model.set("selection", text);
    model.save_changes();
  };
  store.subscribe((change) => {
    if (change === "focus") return;
    clearTimeout(timer);
    timer = setTimeout(report, SELECTION_DELAY_MS);
  });
  const earlier = JSON.parse(model.get("selection"));
  if (earlier) store.choose((choices) => choices.restore(earlier.choices));
}

export default () => {
  const store = new Store(); // One for all views of a result, so that they share a selection.
  return {
    initialize({ model }) {
      receivePages(model, store);
      reportSelection(model, store);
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
