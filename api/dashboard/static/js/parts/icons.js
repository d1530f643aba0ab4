// Line drawings on a grid of 16.

import { h } from "../core/dom.js";

const SVG = "http://www.w3.org/2000/svg";
const RING = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2z";
const PATHS = {
  jobs: "M2 3v10.5h12M4.5 5l2.5 4 2-1 4.5 3",
  cluster: "M2.5 2.5h11v4.5h-11zM2.5 9h11v4.5h-11zM5 4.75h.01M5 11.25h.01",
  disk: "M2.5 9.5h11v4h-11zM2.5 9.5l2-7h7l2 7M11 11.5h.01",
  bin: "M3 4.5h10M6.5 4.5v-2h3v2M4.5 4.5l.5 9h6l.5-9",
  plan: "M3 4h10M3 8h7M3 12h4",
  submit: "M8 3v10M3 8h10",
  sun:
    "M8 5.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5zM8 1.5v1M8 13.5v1M1.5 8h1M13.5 8h1" +
    "M3.4 3.4l.7.7M11.9 11.9l.7.7M3.4 12.6l.7-.7M11.9 4.1l.7-.7",
  moon: "M13.5 9.5A6 6 0 1 1 6.5 2.5a5 5 0 0 0 7 7z",
  leave: "M6.5 2.5H3v11h3.5M7 8h7M11.5 5.5 14 8l-2.5 2.5",
  alert: "M8 2.5 14.2 13.2H1.8zM8 6.8v2.6M8 11.3h.01",
  check: "M3 8.5l3.2 3.2L13 4.8",
  cross: "M4 4l8 8M12 4l-8 8",
  play: "M5 3.2v9.6L12.5 8z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  resize: "M9.5 2.5h4v4M13.5 2.5 9.3 6.7M6.5 13.5h-4v-4M2.5 13.5l4.2-4.2",
  clock: `${RING}M8 5v3.2l2 1.3`,
  barred: `${RING}M3.8 3.8l8.4 8.4`,
  info: `${RING}M8 7.5V11M8 5.2h.01`,
  again: "M13.2 8.5a5.25 5.25 0 1 1-1.5-4.2L13.3 6M13.3 2.7V6H10",
  save: "M8 2.5V10M5 7.2l3 3 3-3M3 13.3h10",
  back: "M2.8 8.5a5.25 5.25 0 1 0 1.5-4.2L2.7 6M2.7 2.7V6H6",
  edit: "M2.5 13.5l.7-3.2 7.6-7.6 2.5 2.5-7.6 7.6zM9.3 4.2l2.5 2.5",
  download: "M8 2v8M4.5 7 8 10.5 11.5 7M3 13.5h10",
  fork: "M4.5 13.5v-11M4.5 10.5c0-3.5 7-1.5 7-6v-2",
  pin: "M8 10v4M4 10h8l-2-3V2.5H6V7z",
  left: "M10 3.5 5.5 8l4.5 4.5",
  right: "M6 3.5 10.5 8 6 12.5",
};

export function icon(name) {
  const drawing = document.createElementNS(SVG, "svg");
  drawing.setAttribute("class", "icon");
  drawing.setAttribute("viewBox", "0 0 16 16");
  drawing.setAttribute("aria-hidden", "true");
  drawing.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return drawing;
}

/** With no `onclick` it is disabled, but in a way that lets it keep the focus. */
export function iconButton(name, label, onclick) {
  const properties = { type: "button", title: label, "aria-label": label, "aria-disabled": !onclick && "true" };
  return h("button.button.square", { ...properties, onclick: onclick || null }, icon(name));
}
