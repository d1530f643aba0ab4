// The other jobs whose curves lie over a job's own. The URL names them.

import { get, Problem } from "../core/api.js";
import { h } from "../core/dom.js";
import { jobLink, rememberFilters } from "../core/links.js";
import { ask } from "../parts/dialogs.js";
import { iconButton } from "../parts/icons.js";
import { swatch } from "../parts/panels.js";
import { attempt } from "../parts/toasts.js";

const COLOURS = [3, 6, 7, 8, 9].map((number) => `series-${number}`); // that no curve has as its own
const JOBS_OFFERED = 200;
const lastChosen = new Map(); // by job, for a return from another of its tabs

export const labelOf = (job) => `${job.name} (${job.id.slice(0, 6)})`;

export function comparison({ id, query, signal, refreshNow }) {
  const wanted = query.has("with") ? query.getAll("with") : (lastChosen.get(id) ?? []);
  let ids;
  remember([...new Set(wanted)].filter((other) => other !== id).slice(0, COLOURS.length));
  /** {id, name, label, step, colour, points, wanted} */
  let runs = [];

  function remember(chosen) {
    lastChosen.set(id, (ids = chosen));
    if (!signal.aborted) rememberFilters(jobLink(id), { with: ids });
  }

  function choose(chosen) {
    remember(chosen);
    refreshNow();
  }

  async function askForAnother() {
    const { items } = await get("/v1/jobs", { limit: JOBS_OFFERED });
    const others = items.filter((job) => job.id !== id && !ids.includes(job.id));
    if (!others.length) throw new Error("There is no other job to compare with.");
    const list = h("select", others.map((job) => h("option", { value: job.id }, `${job.name} (${job.id})`)));
    ask({
      title: "Compare with another job",
      text: "Its curves are drawn over this job's, step for step.",
      fields: h("div.fields", h("label.whole", "Job", list)),
      confirm: "Add its curves",
      dismiss: "Not now",
      action: () => choose([...ids, list.value]),
    });
  }

  async function readOne(other, index, range) {
    const path = `/v1/jobs/${encodeURIComponent(other)}`;
    try {
      const { name, step, generation } = await get(path);
      const wanted = JSON.stringify([range, step, generation]);
      const known = runs.find((run) => run.id === other && run.wanted === wanted);
      const { points } = known ?? (await get(`${path}/chart`, range));
      return { id: other, name, label: labelOf({ id: other, name }), step, colour: COLOURS[index], points, wanted };
    } catch (error) {
      if (!(error instanceof Problem && error.status === 404)) throw error;
      return { id: other, name: `${other} (no such job)`, step: 0, colour: COLOURS[index], points: [] };
    }
  }

  const own = (job) => h("li", swatch("var(--series-0)"), job.name, h("b", "this job"));
  const entry = (run) =>
    h(
      "li",
      { key: run.id },
      swatch(`var(--${run.colour})`),
      h("a", { href: jobLink(run.id) }, run.name),
      h("b", run.id.slice(0, 6)),
      iconButton("cross", `Remove ${run.name}`, () => choose(ids.filter((other) => other !== run.id))),
    );

  return {
    runs: () => runs,
    /** `range` is the query of the chart route. */
    read: async (range) => (runs = await Promise.all(ids.map((other, index) => readOne(other, index, range)))),
    legend: (job) => runs.length > 0 && [own(job), runs.map(entry)],
    button: () =>
      ids.length < COLOURS.length && h("button.button.small", { onclick: () => attempt(askForAnother) }, "Compare"),
  };
}
