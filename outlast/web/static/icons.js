// Small line drawings. Each stands beside words that say the same, so readers of the screen skip them.

import { h } from "./dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5 6.25 6.25 0 0 0 0-12.5Z";
const PATHS = {
  running: "M8 1.75A6.25 6.25 0 1 1 1.75 8",
  waiting: `${RING}M8 4.75v3.75M8 11v.01`,
  paused: `${RING}M6.5 5.75v4.5M9.5 5.75v4.5`,
  completed: `${RING}M5.25 8.25 7.25 10.25 10.75 6`,
  failed: `${RING}M5.9 5.9l4.2 4.2M10.1 5.9l-4.2 4.2`,
  cancelled: `${RING}M3.75 12.25l8.5-8.5`,
  file: "M3.25 1.75h6l3.5 3.5v9h-9.5ZM9 2v3.5h3.5",
  folder: "M1.75 3.25h4.5l1.5 1.75h6.5v8.25H1.75Z",
  download: "M8 2v8.5M4.5 7.25 8 10.75l3.5-3.5M2.5 13.75h11",
  fork: "M4.5 2v12M11.5 2v2.5c0 3-7 2.5-7 6",
  search: "M7 2.25a4.75 4.75 0 1 0 0 9.5 4.75 4.75 0 0 0 0-9.5ZM10.5 10.5 14 14",
  external: "M6.5 3.25H2.75v10h10V9.5M9.5 2.25h4.25V6.5M13.5 2.5 7.5 8.5",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.classList.add("icon", name);
  svg.ariaHidden = "true";
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}

export const badge = (state) => h(`span.badge.${state}`, icon(state), state);
