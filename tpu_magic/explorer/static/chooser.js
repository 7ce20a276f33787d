// The menu that turns the leaderboard's columns on and off.
import { html, refill } from "./dom.js";

export class ColumnChooser {
  constructor(onChange) {
    this.onChange = onChange;
    this.chosen = new Map(); // The columns that the user turned on or off, by key.
    this.menu = html("div", { class: "tmx-menu" });
    const element = html(
      "details",
      {
        class: "tmx-chooser",
        onfocusout: ({ relatedTarget }) =>
          (element.open &&= !relatedTarget || element.contains(relatedTarget)),
        onkeydown: (event) => (element.open &&= event.key !== "Escape"),
      },
      html("summary", { class: "tmx-button" }, "Columns"),
      this.menu,
    );
    this.element = element;
  }

  draw(offered, shown) {
    refill(
      this.menu,
      offered.map((column) => {
        const box = html("input", {
          type: "checkbox",
          "data-key": column.key,
          checked: shown.includes(column) && "",
          onchange: () => {
            this.chosen.set(column.key, box.checked);
            this.onChange();
          },
        });
        return html("label", {}, box, html("span", {}, column.heading));
      }),
    );
  }
}
