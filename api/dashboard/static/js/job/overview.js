// How a job is doing: its figures, curves, incidents, time and ranks.

import { h, patch } from "../core/dom.js";
import * as format from "../core/format.js";
import { incidentLink } from "../core/links.js";
import { faultTitle, outcomeBadge, recoveryOf } from "../incident/story.js";
import { faultCount, heldDevices, progressBar } from "../jobs/standing.js";
import { card, figure, pageOf } from "../parts/panels.js";
import { nothing } from "../parts/placeholders.js";
import { curves } from "./curves.js";
import { rankMap } from "./rank_map.js";
import { samples } from "./samples.js";
import { timeSpent } from "./time_spent.js";

const INCIDENTS_SHOWN = 4;

export function overviewTab(context) {
  const [figures, time, incidents] = [h("dl.figures"), h("div.slot"), h("div.slot")];
  const [charts, ranks, written] = [curves(context), rankMap(context), samples(context)];
  let pageNumber = 0;

  function showIncidents(job, number = pageNumber) {
    pageNumber = number;
    const all = context.story.incidents.toReversed();
    const [page, pager] = pageOf(all, number, INCIDENTS_SHOWN, "incidents", (next) => showIncidents(job, next));
    const list = h("ul.incidents", page.map((incident) => incidentRow(job, incident)));
    patch(incidents, card("Incidents", pager, all.length ? list : nothing("No incidents", "Nothing has broken.")));
  }

  async function refresh(job) {
    patch(figures, headlines(job));
    patch(time, timeSpent(job));
    showIncidents(job);
    await Promise.all([charts.refresh(job), ranks.refresh(job), written.refresh()]);
  }

  const parts = [figures, charts.element, written.element, h("div.halves", time, incidents), ranks.element];
  return { element: h("div.stack", parts), refresh };
}

function headlines(job) {
  const [devices, faults, { checkpoint }] = [heldDevices(job), faultCount(job), job];
  const total = job.total_steps && h("span.muted", ` / ${format.whole(job.total_steps)}`);
  const left = job.seconds_left !== null && h("span", `${format.duration(job.seconds_left)} left`);
  const spares = job.spares.length ? ` + ${format.count(job.spares.length, "spare")}` : "";
  const layout = job.layout && format.layoutName(job.layout) + spares;
  const use = job.state === "queued" ? "kept warm while it waits" : layout;
  const pace = job.step_seconds && `${format.duration(job.step_seconds)} a step`;
  return [
    figure("Step", [format.whole(job.step), total], [progressBar(job), left], "wide"),
    figure("Loss", format.precise(job.loss), job.loss !== null && `at step ${format.whole(job.step)}`),
    Boolean(job.best_step) &&
      figure("Best step", format.whole(job.best_step), `eval loss ${format.precise(job.best_eval_loss)}`),
    figure("Tokens/s", format.compact(job.tokens_per_second), pace),
    figure("Goodput", format.percent(job.goodput), faults ? `with ${format.count(faults, "fault")}` : "no faults"),
    figure("Devices", format.whole(devices), devices > 0 && use),
    figure("Last checkpoint", format.whole(checkpoint?.step), checkpoint ? format.ago(checkpoint.time) : "none yet"),
  ];
}

function incidentRow(job, incident) {
  const { fault, number } = incident;
  const recovery = recoveryOf(incident);
  const lost = Number.isInteger(recovery?.steps_lost) ? `, ${format.count(recovery.steps_lost, "step")} lost` : "";
  const cost = recovery && `in ${format.duration(recovery.seconds)}${lost}`;
  return h(
    "li",
    { key: number },
    h(
      "div",
      h("a", { href: incidentLink(job.id, number) }, faultTitle(fault)),
      h("span.aside", { title: format.moment(fault.time) }, format.ago(fault.time)),
      h("small", { title: fault.message }, fault.message),
    ),
    h("div.outcome", outcomeBadge(incident, job), h("small", cost)),
  );
}
