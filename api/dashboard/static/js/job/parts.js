// The lines of a figure that has a value for each source, eval set or layer.

import { h } from "../core/dom.js";
import { swatch } from "../parts/panels.js";

const COLOURS = 10;
const MOST_NAMED = 12;

export function linesOfParts(curve, points) {
  const byLabel = new Map();
  const prefix = `${curve.name}/`;
  for (const point of points) {
    for (const [name, values] of Object.entries(point.curves).filter(([name]) => name.startsWith(prefix))) {
      const label = name.slice(prefix.length);
      if (!byLabel.has(label)) byLabel.set(label, []);
      byLabel.get(label).push({ ...point, curves: { [curve.name]: values } });
    }
  }
  const labels = [...byLabel.keys()].sort((one, other) => one.localeCompare(other, "en", { numeric: true }));
  return labels.map((label, at) => ({ label, points: byLabel.get(label), colour: `series-${at % COLOURS}` }));
}

/** Of many lines, it names those that end highest. */
export function legendOfParts(curve, lines) {
  const last = (line) => line.points.at(-1).curves[curve.name][1];
  const named = new Set(lines.toSorted((one, other) => last(other) - last(one)).slice(0, MOST_NAMED));
  const item = (line) => h("li", swatch(`var(--${line.colour})`), line.label, h("b", curve.format(last(line))));
  const unnamed = lines.length - named.size;
  return [...lines.filter((line) => named.has(line)).map(item), unnamed > 0 && h("li.muted", `${unnamed} lower`)];
}
