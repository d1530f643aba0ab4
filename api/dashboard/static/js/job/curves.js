// A job's curves, which share one range of steps.

import { get, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { bytes, compact, count, layoutName, percent, precise, whole } from "../core/format.js";
import { incidentLink, jobLink } from "../core/links.js";
import { causeName } from "../incident/story.js";
import { choice } from "../parts/panels.js";
import { comparison, labelOf } from "./comparison.js";
import { legendOfParts, linesOfParts } from "./parts.js";
import { loadPlotly, plot } from "./plot.js";

const POINTS = 600;
const MOST_MARKS = 200;
const MOST_BRANCHES = 20;
const SPANS = [[0, "All"], [10_000, "Last 10k"], [1000, "Last 1k"], [100, "Last 100"]];
const memoryUnit = (most) => (most < 2 ** 31 ? [2 ** 20, " MiB"] : [2 ** 30, " GiB"]);
const LOSS = { name: "loss", title: "Loss", colour: "series-0", format: precise, mayBeLogarithmic: true };
const TOKENS = { format: compact, ticks: "~s", isRare: true };
const REWARD = { ...LOSS, isRare: true, mayBeLogarithmic: false };
// A rare curve has a panel only once it has a point. One with parts has a line for each source, eval set or layer.
const CURVES = [
  LOSS,
  { name: "grad_norm", title: "Gradient norm", colour: "series-4", format: precise, mayBeLogarithmic: true },
  { name: "tokens_per_second", title: "Tokens/s", colour: "series-1", format: compact, ticks: "~s" },
  { name: "mfu", title: "MFU", colour: "series-2", format: percent, ticks: "~%" },
  { name: "peak_memory_bytes", title: "Peak memory", colour: "series-5", format: bytes, unitOf: memoryUnit },
  { ...LOSS, name: "eval_loss", title: "Held-out loss", isRare: true },
  { name: "reward_accuracy", title: "Preference accuracy", colour: "series-2", format: percent, ticks: "~%", isRare: true },
  { ...REWARD, name: "reward_margin", title: "Reward margin", colour: "series-3" },
  { ...REWARD, name: "chosen_reward", title: "Reward of chosen answers", colour: "series-5" },
  { ...REWARD, name: "rejected_reward", title: "Reward of rejected answers", colour: "series-6" },
  { ...REWARD, name: "kl", title: "KL from the reference", colour: "series-7" },
  { ...REWARD, name: "eval_rewards", title: "Held-out rewards", hasParts: true },
  { name: "lr", title: "Learning rate", colour: "series-1", format: precise, ticks: ".1e", isRare: true },
  { name: "expert_load", title: "Expert load", colour: "series-2", format: precise, isRare: true },
  { ...LOSS, name: "eval_losses", title: "Held-out loss by set", hasParts: true, isRare: true },
  { ...LOSS, name: "scores", title: "Scores", hasParts: true, isRare: true, mayBeLogarithmic: false },
  { ...LOSS, name: "source_losses", title: "Loss by source", hasParts: true, isRare: true },
  { ...LOSS, name: "max_logit", title: "Largest logit", colour: "series-3", isRare: true },
  { ...LOSS, name: "z_loss", title: "z-loss", colour: "series-6", isRare: true },
  { ...LOSS, name: "router_z_loss", title: "Routers' z-loss", colour: "series-7", isRare: true },
  { ...LOSS, name: "balance_loss", title: "Balance loss", colour: "series-8", isRare: true },
  { ...LOSS, name: "grad_norms", title: "Gradient norm by layer", hasParts: true, isRare: true },
  { ...LOSS, name: "weight_norms", title: "Weight norm by layer", hasParts: true, isRare: true },
  { ...TOKENS, name: "noise_scale", title: "Noise scale, in tokens", colour: "series-4", mayBeLogarithmic: true },
  { ...TOKENS, name: "tokens_trained", title: "Tokens trained", colour: "series-5" },
];

export function curves(context) {
  const { id, story, signal, refreshNow } = context;
  const others = comparison(context);
  const view = { span: 0, zoom: null, isLogarithmic: false };
  const panels = CURVES.map(panelOf);
  const tools = h("div.chart-tools");
  const grid = h("div.charts", panels.map((panel) => panel.element));
  let [points, fetched, drawn, lastStep, isDragging, shown] = [[], null, null, 0, false, null];

  function change(changes) {
    Object.assign(view, changes);
    showTools();
    refreshNow();
  }

  function showTools() {
    const { zoom, span, isLogarithmic } = view;
    const has = (kind) => story.events.some((event) => event.kind === kind);
    const marks = new Set(marksOf(id, story).map((mark) => mark.kind));
    const scales = [[false, "Linear"], [true, "Log"]];
    patch(
      tools,
      h(
        "ul.legend",
        h("li", h("span.mark.fault"), "Fault"),
        h("li", h("span.mark.resize"), "Resize"),
        marks.has("update") && h("li", h("span.mark.update"), "Update"),
        marks.has("rollback") && h("li", h("span.mark.rollback"), "Rollback"),
        has("spike") && h("li", h("span.mark.spike"), "Spike"),
        has("rolled_back") && h("li", h("span.mark.branch"), "Abandoned"),
        others.legend(shown),
        points[0]?.steps > 1 && h("li", h("span.mark.band"), `Range of ${count(points[0].steps, "step")}`),
        h("li.muted", zoom ? `Steps ${whole(zoom[0])} to ${whole(zoom[1])}` : "Drag to zoom"),
      ),
      others.button(),
      choice("Steps", SPANS, zoom ? null : span, (chosen) => change({ span: chosen, zoom: null })),
      choice("Scale", scales, isLogarithmic, (chosen) => change({ isLogarithmic: chosen })),
    );
  }

  function listenTo(canvas) {
    canvas.on("plotly_relayout", (changes) => {
      if (!("xaxis.range[0]" in changes)) return;
      const first = Math.max(1, Math.floor(changes["xaxis.range[0]"]));
      change({ zoom: [first, Math.max(first + 1, Math.ceil(changes["xaxis.range[1]"]))] });
    });
    canvas.on("plotly_doubleclick", () => change({ span: 0, zoom: null }));
    canvas.on("plotly_click", ({ points: near, event }) => {
      const isAtTheTop = event.clientY - canvas.getBoundingClientRect().top < 32;
      const link = near.find((point) => point.customdata)?.customdata;
      if (link && isAtTheTop) location.hash = link;
    });
  }

  function branches() {
    const rollbacks = story.events.filter((event) => event.kind === "rolled_back");
    return rollbacks.slice(-MOST_BRANCHES).map((event) => event.abandoned ?? []);
  }

  const hasPoints = () => [points, ...branches(), ...others.runs().map((run) => run.points)].some((all) => all.length);

  function draw() {
    if (!fetched || (hasPoints() && !window.Plotly)) return;
    const { theme } = document.documentElement.dataset;
    const compared = others.runs().map((run) => [run.id, run.wanted]);
    const state = JSON.stringify([fetched, compared, view, story.events.length, grid.clientWidth, theme]);
    if (signal.aborted || isDragging || !grid.clientWidth || state === drawn) return;
    drawn = state;
    const first = view.span ? Math.max(0, lastStep - view.span) : 0;
    const beside = [...branches().map((branch) => ({ points: branch, isAbandoned: true })), ...others.runs()];
    const ends = [{ points }, ...(view.span ? [] : beside)].map((line) => line.points.at(-1)?.step ?? 0);
    const range = view.zoom ?? [first, Math.max(first + 2, lastStep, ...ends)];
    const marks = marksOf(id, story).filter(({ step }) => step >= range[0] && step <= range[1]);
    const isSeen = (point) => point.step >= range[0] && point.step <= range[1];
    for (const { curve, element, canvas, latest, absence, legend } of panels) {
      const isKnown = (point) => curve.name in point.curves;
      const known = points.filter(isKnown);
      const seen = beside.map((line) => ({ ...line, points: line.points.filter(isKnown).filter(isSeen) }));
      const lines = curve.hasParts ? linesOfParts(curve, points) : seen.filter((line) => line.points.length);
      patch(legend, curve.hasParts && legendOfParts(curve, lines));
      const isEmpty = !known.length && !lines.length;
      if (!isEmpty) element.hidden = false;
      const value = known.length ? curve.format(known.at(-1).curves[curve.name][1]) : "";
      patch(latest, value);
      patch(absence, isEmpty && (points.length ? "Not measured" : view.zoom ? "No steps here" : "No steps yet"));
      canvas.ariaLabel = `${curve.title} by step${value && `, ending at ${value}`}`;
      if (isEmpty && !canvas.data) continue;
      const isNew = !canvas.data;
      const label = others.runs().length > 0 && labelOf(shown);
      const { isLogarithmic } = view;
      plot(canvas, curve, known, { label, lines, marks: marks.slice(-MOST_MARKS), range, isLogarithmic });
      if (isNew) listenTo(canvas);
    }
  }

  async function refresh(job) {
    shown = job;
    const [first, last] = view.zoom ?? [view.span ? Math.max(1, job.step - view.span) : null, null];
    const wanted = JSON.stringify([first, last, job.step, job.generation, job.state, story.events.length]);
    if (wanted !== fetched) {
      ({ points } = await get(`/v1/jobs/${id}/chart`, { first, last, points: POINTS }));
      [fetched, lastStep] = [wanted, job.step];
    }
    await others.read({ first, last: view.span && !view.zoom ? Math.max(1, job.step) : last, points: POINTS });
    showTools();
    // The rest of the page does not wait for Plotly. If that cannot be loaded, the next refresh tries again.
    if (hasPoints()) loadPlotly().then(draw, showAbsence);
    else draw();
  }

  function showAbsence(error) {
    for (const { absence } of panels) patch(absence, error.message);
  }

  const sizes = new ResizeObserver(() => requestAnimationFrame(draw));
  sizes.observe(grid);
  addEventListener("themechange", draw, { signal });
  // A redraw would break off a drag.
  grid.addEventListener("pointerdown", () => (isDragging = true));
  for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (isDragging = false), { signal });
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    for (const { canvas } of panels) if (canvas.data) Plotly.purge(canvas);
  });
  showTools();
  return { element: h("div.curves", tools, grid), refresh };
}

function panelOf(curve) {
  const [canvas, latest, absence] = [h("div.canvas", { role: "img" }), h("span.latest"), h("p.absence", "Loading…")];
  const header = h("header", h("h2", curve.title), latest);
  const properties = { "aria-label": curve.title, hidden: curve.isRare, class: curve.hasParts && "of-parts" };
  const legend = h("ul.legend.parts");
  const element = h("section.card.chart", properties, header, h("div.frame", canvas, absence), legend);
  return { curve, canvas, latest, absence, legend, element };
}

function marksOf(jobId, story) {
  const of = (kind) => story.events.filter((event) => event.kind === kind);
  const link = withQuery(jobLink(jobId, "events"), { kind: "Spikes" });
  // A resize has a mark of its own once it happens, and a layout that an update brings is part of that update.
  const isOfTheRun = ({ set = {}, unskip = [] }) =>
    unskip.length || Object.keys(set).some((field) => !/^(resources|priority)\b/.test(field));
  const isResize = (event) => !["update", "rollback"].includes(event.because) || event.devices !== event.from_devices;
  const resize = ({ step, layout }) => ({ step, kind: "resize", label: `Resized to ${layoutName(layout)}`, link: "" });
  return [
    ...of("updated")
      .filter(isOfTheRun)
      .map(({ at_step: step }) => ({ step, kind: "update", label: "Updated", link: "" })),
    ...of("rolled_back").map(({ step }) => ({ step, kind: "rollback", label: "Rolled back to here", link: "" })),
    ...of("spike").map(({ step }) => ({ step, kind: "spike", label: "Spike", link })),
    ...of("resized").filter(isResize).map(resize),
    ...story.incidents.map(({ fault, number }) => ({
      step: fault.step,
      kind: "fault",
      label: causeName(fault.cause),
      link: incidentLink(jobId, number),
    })),
  ];
}
