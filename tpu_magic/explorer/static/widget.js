// The entrance for anywidget, and the other half of notebook.py.
import { mount } from "./app.js";
import { html } from "./dom.js";
import { Link } from "./link.js";
import { sharePresence, shareSelection } from "./sharing.js";
import { Store } from "./store.js";

export default () => {
  const store = new Store(); // One for all views of a result, so that they share a selection.
  let countViews;
  return {
    initialize({ model }) {
      const link = new Link(model, store);
      shareSelection(model, store, link);
      countViews = sharePresence(model, link);
      return () => link.close();
    },
    render({ model, el }) {
      el.append(html("style", {}, model.get("style_sheet")));
      const unmount = mount(el, store, { followsSystemTheme: false });
      const rule = `.${model.get("fallback_class")} { display: none !important; }`;
      const hider = document.head.appendChild(html("style", {}, rule));
      countViews(+1);
      return () => {
        countViews(-1);
        hider.remove();
        unmount();
      };
    },
  };
};
