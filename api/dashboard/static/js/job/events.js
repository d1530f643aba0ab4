// A job's events, newest first.

import { h, patch } from "../core/dom.js";
import { moment, whole, words } from "../core/format.js";
import { incidentLink } from "../core/links.js";
import { maySteer } from "../core/rights.js";
import { Tail } from "../core/tail.js";
import { causeName } from "../incident/story.js";
import { icon } from "../parts/icons.js";
import { choice, table } from "../parts/panels.js";
import { loading, nothing } from "../parts/placeholders.js";
import { attempt } from "../parts/toasts.js";
import { spikeDetails } from "./spike.js";

const LOOKS = new Map([
  ["starting", ["plain", "play"]],
  ["started", ["info", "play"]],
  ["resized", ["info", "resize"]],
  ["moved", ["info", "leave"]],
  ["leaving", ["warn", "leave"]],
  ["restarted", ["info", "again"]],
  ["resumed", ["info", "play"]],
  ["fault", ["bad", "alert"]],
  ["recovered", ["good", "again"]],
  ["checkpoint", ["plain", "save"]],
  ["saved", ["plain", "save"]],
  ["pinned", ["info", "pin"]],
  ["unpinned", ["plain", "pin"]],
  ["updated", ["info", "edit"]],
  ["rolled_back", ["warn", "back"]],
  ["taken_over", ["warn", "barred"]],
  ["profiled", ["plain", "clock"]],
  ["refused", ["bad", "barred"]],
  ["spike", ["warn", "alert"]],
  ["evaluation", ["plain", "jobs"]],
  ["samples", ["plain", "edit"]],
  ["reference", ["plain", "jobs"]],
  ["quarantined", ["warn", "barred"]],
  ["waiting", ["plain", "clock"]],
  ["suspended", ["plain", "pause"]],
  ["cancelled", ["plain", "barred"]],
  ["failed", ["bad", "cross"]],
  ["scores", ["good", "check"]],
  ["succeeded", ["good", "check"]],
]);
const FILTERS = {
  All: [],
  Faults: ["fault", "recovered", "quarantined", "skipped", "failed"],
  Spikes: ["spike", "skipped"],
  Operations: ["updated", "rolled_back", "saved", "pinned", "unpinned", "profiled", "refused"],
  Resizes: ["started", "resized", "moved", "restarted", "leaving", "yielding", "waiting", "suspended", "resumed"],
  Samples: ["samples"],
  Checkpoints: ["checkpoint", "checkpoint_failed", "checkpoint_damaged", "scores", "no_scores"],
};

export function eventMark(kind) {
  const [tone, iconName] = LOOKS.get(kind) ?? ["warn", "info"];
  return h("span.event-mark", { class: tone }, icon(iconName));
}

export function eventsTab({ id, story, query, refreshNow }) {
  const [tools, list] = [h("header"), h("div")];
  let tail, job;

  function filter(name) {
    tail = new Tail(`/v1/jobs/${id}/events`, { kind: FILTERS[name] }, 100);
    const options = Object.keys(FILTERS).map((label) => [label, label]);
    patch(tools, choice("Kind", options, name, filter));
    patch(list, loading());
    refreshNow();
  }

  function row(event) {
    const isIts = ({ fault }) => fault.time === event.time && fault.message === event.message;
    const incident = event.kind === "fault" && story.incidents.find(isIts);
    const link = incident && h("a", { href: incidentLink(id, incident.number) }, causeName(event.cause));
    return h(
      "tr",
      { key: event.key },
      h("td", h("div.kind", eventMark(event.kind), link || words(event.kind))),
      h("td.number", whole(event.step)),
      h("td.prose", event.message, extras(event)),
      h("td.number.muted", moment(event.time)),
    );
  }

  function extras(event) {
    if (event.kind === "spike") return spikeDetails(event, job, refreshNow);
    const href = `/v1/jobs/${id}/profiles/${encodeURIComponent(event.act)}`;
    return event.kind === "profiled" && maySteer(job) && [" ", h("a", { href, download: true }, "Download the trace")];
  }

  function render() {
    if (!tail.isLoaded) return;
    const rows = tail.records.toReversed().map(row);
    const onclick = () => attempt(() => tail.readOlder().then(render));
    patch(
      list,
      rows.length ? table(["Event", "Step#", "What happened", "Time#"], rows) : nothing("No such events yet"),
      tail.hasOlder && h("footer.pager", h("button.button", { onclick }, "Load older events")),
    );
  }

  async function refresh(fresh) {
    job = fresh;
    await tail.readNewer();
    render();
  }

  const asked = query.get("kind") === "Acts" ? "Operations" : query.get("kind"); // older links say Acts
  filter(Object.keys(FILTERS).find((name) => name === asked) ?? "All");
  return { element: h("section.card.flush", { "aria-label": "Events" }, tools, list), refresh };
}
