// Draws one curve with Plotly. Plotly reads tags in its text, so it is given no text that has any.

import { Problem } from "../core/api.js";
import { h } from "../core/dom.js";

const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
const MOST_LINES_IN_A_HOVER = 12;
const withoutTags = (text) => text.replace(/[<>&]/g, " ");
let loaded = null;

/** It is large, so only a page with a curve to draw asks for it. */
export function loadPlotly() {
  loaded ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loaded = null;
      script.remove();
      reject(new Problem(0, "The charts' script could not be loaded."));
    };
    const script = document.head.appendChild(h("script", { src: "/static/plotly.min.js", onload: resolve, onerror }));
  });
  return loaded;
}

/**
 * `lines` are {points, isAbandoned} or {points, colour, label}, and lie beneath the curve's own.
 * `marks` are {step, kind, label, link}. `range` is that of the steps.
 */
export function plot(element, curve, points, { label, lines, marks, range, isLogarithmic }) {
  const style = getComputedStyle(element);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const all = [...points, ...lines.flatMap((line) => line.points)];
  const [unit, ticksuffix] = curve.unitOf?.(Math.max(...all.map((point) => point.curves[curve.name][2]))) ?? [1, ""];
  const traces = [
    ...lines.map((line) => lineTrace(curve, line, unit, colour(line.colour ?? curve.colour))),
    ...curveTraces(curve, points, unit, colour(curve.colour), label),
    markTrace(marks, colour),
  ];
  const axis = { gridcolor: colour("grid"), zeroline: false, ticklabelstandoff: 6 };
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 56, r: 12, t: 10, b: 26 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: style.fontFamily, size: 11, color: colour("muted") },
    showlegend: false,
    hovermode: curve.hasParts && lines.length > MOST_LINES_IN_A_HOVER ? "closest" : "x unified",
    hoverdistance: 8,
    hoverlabel: { bgcolor: colour("raised"), bordercolor: colour("edge"), font: { color: colour("text"), size: 12 } },
    xaxis: {
      ...axis,
      range: [...range],
      showgrid: false,
      linecolor: colour("edge"),
      showline: true,
      nticks: Math.min(Math.ceil(element.clientWidth / 90), Math.ceil(range[1] - range[0]) + 1),
      hoverformat: ",d",
      unifiedhovertitle: { text: "Step %{x:,d}" },
      separatethousands: true,
      showspikes: true,
      spikemode: "across",
      spikethickness: -2,
      spikedash: "solid",
      spikecolor: colour("edge"),
    },
    yaxis: {
      ...axis,
      fixedrange: true,
      nticks: element.clientHeight > 200 ? 7 : 4,
      type: isLogarithmic && curve.mayBeLogarithmic ? "log" : "linear",
      rangemode: curve.mayBeLogarithmic ? "normal" : "tozero",
      tickformat: curve.ticks,
      ticksuffix,
      minorloglabels: "complete",
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: marks.map(({ step, kind }) => ({
      type: "line",
      layer: "below",
      yref: "paper",
      x0: step,
      x1: step,
      y0: 0,
      y1: 1,
      opacity: 0.55,
      line: { width: 1, dash: MARKS[kind].dash ?? "1px,3px", color: colour(kind === "fault" ? "bad-mark" : "muted") },
    })),
  };
  return Plotly.react(element, traces, layout, CONFIG);
}

function curveTraces(curve, points, unit, colour, label) {
  const named = (value) => (label ? `${withoutTags(label)}: ${value}` : value);
  const x = points.map((point) => point.step);
  const [least, mean, most] = [0, 1, 2].map((index) => points.map((point) => point.curves[curve.name][index]));
  const scaled = (values) => values.map((value) => value / unit);
  const edge = { x, mode: "lines", line: { width: 0.7, color: `${colour}55` }, hoverinfo: "skip" };
  const extremes = (index) => ` (${curve.format(least[index])} to ${curve.format(most[index])})`;
  const line = {
    x,
    y: scaled(mean),
    mode: points.length < 30 ? "lines+markers" : "lines",
    line: { color: colour, width: 1.6 },
    marker: { size: 4 },
    text: points.map((point, index) => named(curve.format(mean[index]) + (point.steps > 1 ? extremes(index) : ""))),
    hovertemplate: "%{text}<extra></extra>",
  };
  if (points.every((point) => point.steps === 1)) return [line];
  return [{ ...edge, y: scaled(least) }, { ...edge, y: scaled(most), fill: "tonexty", fillcolor: `${colour}33` }, line];
}

function lineTrace(curve, { points, isAbandoned, label }, unit, colour) {
  const line = curveTraces(curve, points, unit, colour, label).at(-1);
  return isAbandoned ? { ...line, opacity: 0.3, hovertemplate: "%{text}, abandoned<extra></extra>" } : line;
}

const MARKS = {
  fault: { symbol: "triangle-down", colour: "bad-mark", size: 10, isOnTop: true, dash: "3px,3px" },
  spike: { symbol: "circle", colour: "series-2", size: 7, isOnTop: true },
  resize: { symbol: "diamond", colour: "muted", size: 7 },
  update: { symbol: "square", colour: "series-1", size: 7 },
  rollback: { symbol: "triangle-left", colour: "series-4", size: 10 },
};

function markTrace(marks, colour) {
  const looks = marks.map((mark) => MARKS[mark.kind]);
  return {
    x: marks.map((mark) => mark.step),
    y: looks.map((look) => (look.isOnTop ? 1 : 0)),
    yaxis: "y2",
    mode: "markers",
    cliponaxis: false,
    marker: {
      size: looks.map((look) => look.size),
      symbol: looks.map((look) => look.symbol),
      color: looks.map((look) => colour(look.colour)),
      opacity: 1,
      line: { width: 0 },
    },
    text: marks.map((mark) => withoutTags(mark.label)),
    customdata: marks.map((mark) => mark.link),
    hovertemplate: "%{text}<extra></extra>",
  };
}
