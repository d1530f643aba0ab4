// An incident: what broke, the evidence, what was done, and what it cost.

import { get } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { duration, layoutName, moment, percent, shortId, UNKNOWN, whole, words } from "../core/format.js";
import { incidentLink, jobLink, logsLink, nodeLink } from "../core/links.js";
import { setTitle } from "../frame.js";
import { eventMark } from "../job/events.js";
import { icon } from "../parts/icons.js";
import { card, crumbs, facts, figure } from "../parts/panels.js";
import { live, nothing } from "../parts/placeholders.js";
import { evidenceOf } from "./evidence.js";
import { causeMeaning, causeName, faultTitle, isOngoing, outcomeBadge, recoveryOf, Story } from "./story.js";

const SOURCES = { memory: "the nodes' own snapshots", peer: "a copy on another node", storage: "a checkpoint" };

export function incidentPage({ signal, id }) {
  const story = new Story(id);
  const body = h("div.stack");
  let job, number;

  function render() {
    const incident = story.incidents[number - 1];
    setTitle(`Incident ${number} of ${job.name}`);
    patch(
      body,
      incident
        ? report(job, incident, story.incidents.length)
        : nothing(`There is no incident ${number}`, h("a", { href: jobLink(id) }, `Go to ${job.name}`)),
    );
  }

  async function refresh() {
    job = await get(`/v1/jobs/${id}`);
    await story.readOn();
    if (!signal.aborted) render();
  }

  function show(part) {
    number = Number(part);
    if (job) render();
  }

  return { element: live(signal, refresh, body).element, show };
}

function report(job, incident, total) {
  const { fault, number } = incident;
  const neighbour = (other, ...label) =>
    other >= 1 && other <= total && h("a.button", { key: other - number, href: incidentLink(job.id, other) }, label);
  return [
    h(
      "div.heading",
      h(
        "div",
        crumbs(["Jobs", "#/jobs"], [job.name, jobLink(job.id)]),
        h("div.title", h("h1", faultTitle(fault)), outcomeBadge(incident, job)),
        h("p.muted", `Incident ${number} of ${total} · ${moment(fault.time)}`),
      ),
      h("div.actions", neighbour(number - 1, icon("left"), "Earlier"), neighbour(number + 1, "Later", icon("right"))),
    ),
    h("section.cost", { "aria-label": "What it cost" }, cost(job, incident)),
    h(
      "div.columns",
      { key: number },
      h("div.stack", whatBroke(job, fault), card("Evidence", null, evidenceOf(fault))),
      card("What was done", null, timeline(job, incident)),
    ),
  ];
}

function whatBroke(job, fault) {
  const hasRank = Number.isInteger(fault.rank);
  const rank = hasRank && [`Rank ${fault.rank} · `, h("a", { href: logsLink(job.id, fault.rank) }, "its log")];
  return card(
    "What broke",
    null,
    h("p.lead", fault.message),
    facts([
      ["Cause", [causeName(fault.cause), h("small", causeMeaning(fault.cause))]],
      ["Culprit", rank || (fault.node_id ? "A whole node, or several of its ranks" : "No single rank or node")],
      ["Node", fault.node_id && h("a", { href: nodeLink(fault.node_id) }, h("code", shortId(fault.node_id)))],
      ["Device", fault.device && h("code", fault.device)],
    ]),
  );
}

function cost(job, incident) {
  if (incident.isFinding) return costOfFinding(incident.fault);
  const recovery = recoveryOf(incident);
  const faults = 1 + incident.aftermath.filter((event) => event.kind === "fault").length;
  const isOpen = isOngoing(incident, job);
  const seconds = isOpen ? Math.max(0, Math.round(Date.now() / 1000 - incident.fault.time)) : recovery?.seconds;
  const span = faults > 1 ? `for ${faults} faults together` : "from the fault to training again";
  const [lost, source] = [recovery?.steps_lost, recovery?.source];
  const unknown = recovery && "only the job's own code knows";
  const work = lost ? job.step_seconds && `about ${duration(lost * job.step_seconds)} of training` : unknown;
  return h(
    "dl.figures",
    figure("Time lost", duration(seconds), isOpen ? "so far" : recovery ? span : "no restart followed"),
    figure("Steps to repeat", whole(lost), lost === 0 ? "no work was lost" : work),
    figure("Device time lost", duration(recovery && seconds * recovery.devices), recovery && "summed over its devices"),
    figure("State from", source ? words(source) : UNKNOWN, source ? SOURCES[source] : unknown),
    figure("Devices after", whole(recovery?.devices), recovery?.layout && layoutName(recovery.layout)),
  );
}

function costOfFinding({ evidence }) {
  return h(
    "dl.figures",
    figure("Time lost", duration(0), "the job trained on"),
    figure("Steps to repeat", 0, "no work was lost"),
    evidence?.slowdown && figure("Steps slower by", percent(evidence.slowdown - 1), "while it kept that device"),
  );
}

function timeline(job, incident) {
  const { fault, aftermath } = incident;
  const entry = (event) =>
    h(
      "li",
      eventMark(event.kind),
      h(
        "div",
        h("strong", event === fault ? "Found" : words(event.kind)),
        h("span.aside", event === fault ? moment(event.time) : `+ ${duration(event.time - fault.time)}`),
        h("p", event.message),
      ),
    );
  const pending = isOngoing(incident, job) && h("li.pending", h("span.spinner"), h("p", "Waiting to train again…"));
  return h("ol.timeline", [fault, ...aftermath].map(entry), pending);
}
