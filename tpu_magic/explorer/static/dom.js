// Building elements. Strings only ever become text nodes, so a user's text cannot be markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") element.style.cssText = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Replaces the children, and keeps the keyboard on the element with the same `data-key`.
export function refill(parent, ...children) {
  const active = parent.getRootNode().activeElement;
  const key = parent.contains(active) ? active.dataset.key : undefined;
  parent.replaceChildren(...present(children));
  if (key !== undefined) byKey(parent, key)?.focus({ preventScroll: true });
}

export function byKey(parent, key) {
  return [...parent.querySelectorAll("[data-key]")].find((element) => element.dataset.key === key);
}

export function panel(name, title, tools, ...body) {
  return html(
    "section",
    { class: `tmx-panel tmx-${name}`, "aria-label": title },
    html(
      "div",
      { class: "tmx-panel-head" },
      html("span", { class: "tmx-panel-title" }, title),
      tools,
    ),
    body,
  );
}

export function button(label, onclick, attributes = {}) {
  return html("button", { type: "button", class: "tmx-button", onclick, ...attributes }, label);
}

export function pointerIn(element, event) {
  const box = element.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}
