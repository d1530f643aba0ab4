// One job: its heading, and a tab below it.

import { operationsBar } from "../operations/buttons.js";
import { get } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { ago, moment } from "../core/format.js";
import { jobLink } from "../core/links.js";
import { deleteButton } from "../disk/removing.js";
import { setTitle } from "../frame.js";
import { Story } from "../incident/story.js";
import { stateBadge } from "../jobs/standing.js";
import { steeringButtons } from "../jobs/steering.js";
import { crumbs } from "../parts/panels.js";
import { live, notice } from "../parts/placeholders.js";
import { checkpointsTab } from "./checkpoints.js";
import { eventsTab } from "./events.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { specTab } from "./spec.js";

// A tab gets {id, story, signal, query, refreshNow} and gives {element, refresh(job)}.
// That job also has `hasModel`, which is false if it brings its own code.
const TABS = [
  [undefined, "Overview", overviewTab],
  ["events", "Events", eventsTab],
  ["checkpoints", "Checkpoints", checkpointsTab],
  ["logs", "Logs", logsTab],
  ["spec", "Spec", specTab],
];

export function jobPage({ signal, id }) {
  const story = new Story(id);
  const [top, tabs, body] = [h("div.stack"), h("nav.tabs", { "aria-label": "Views of the job" }), h("div")];
  let tab, life, origin;

  async function refresh(reveal) {
    origin ??= await originOf(id);
    const job = { ...(await get(`/v1/jobs/${id}`)), ...origin };
    await story.readOn();
    if (signal.aborted) return;
    setTitle(job.name);
    patch(top, heading(job, refreshNow));
    reveal();
    await tab.refresh(job);
  }

  function show(part, query) {
    const link = ([name, label]) => h("a", { href: jobLink(id, name), "aria-current": name === part && "page" }, label);
    patch(tabs, TABS.map(link));
    life?.abort();
    life = new AbortController();
    tab = TABS.find(([name]) => name === part)[2]({ id, story, signal: life.signal, query, refreshNow });
    body.replaceChildren(tab.element);
    refreshNow();
  }

  const { element, refreshNow } = live(signal, refresh, top, tabs, body);
  signal.addEventListener("abort", () => life.abort());
  setTitle("Job");
  return { element, show };
}

async function originOf(id) {
  const { model, fork_from: fork } = await get(`/v1/jobs/${id}/spec`);
  const orNull = (error) => (error.status === 404 ? null : Promise.reject(error));
  return { hasModel: Boolean(model), fork, parent: fork && (await get(`/v1/jobs/${id}/parent`).catch(orNull)) };
}

function lineage({ fork, parent }) {
  const name = parent ? h("a", { href: jobLink(parent.id) }, parent.name) : h("code", fork.output);
  return h("span", "forked from ", name, fork.step && ` after step ${fork.step}`);
}

function heading(job, changed) {
  const when = (what, time) => time && h("span", { title: moment(time) }, `${what} ${ago(time)}`);
  const tone = { failed: "bad", recovering: "warn" }[job.state] ?? "info";
  const heir = job.taken_over_by;
  return [
    h(
      "div.heading",
      h(
        "div",
        crumbs(["Jobs", "#/jobs"]),
        h("div.title", h("h1", job.name), h("span", { role: "status", "aria-label": "State" }, stateBadge(job))),
        h(
          "p.particulars",
          h("code", job.id),
          h("span", `by ${job.owner}`),
          h("span", `priority ${job.priority}`),
          job.fork && lineage(job),
          when("submitted", job.created_at),
          when("stopped", job.ended_at),
          h("code", job.output),
        ),
      ),
      h("div.actions", steeringButtons(job, changed), deleteButton(job, () => location.assign("#/jobs"))),
    ),
    job.reason && notice(tone, job.reason),
    heir && notice("warn", "Job ", h("a", { href: jobLink(heir) }, heir), " has taken over its output."),
    operationsBar(job, changed),
  ];
}
