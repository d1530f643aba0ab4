// A job's events but for its checkpoints, and the incidents that they make up.

import { get } from "../core/api.js";
import { whole, words } from "../core/format.js";
import { isActive } from "../jobs/standing.js";
import { badge } from "../parts/panels.js";

const ENDINGS = ["recovered", "started", "suspended", "cancelled", "failed", "succeeded"];
const MEASURES = ["resized", "quarantined", "skipped", "waiting", "node_unfit", "unprotected", "checkpoint_damaged"];
// These are part of no incident. Each makes the page read its curves and checkpoints again.
const STEERING = ["spike", "updated", "rolled_back", "pinned", "unpinned", "saved", "scores"];
const KINDS = ["fault", "moved", "leaving", ...ENDINGS, ...MEASURES, ...STEERING];
const ANSWER_SECONDS = 600; // a later resize or quarantine is not put down to a finding
const CAUSES = new Map([
  ["crash", ["Crash", "A trainer or the controller ended, or a device raised an error."]],
  ["hang", ["Hang", "No rank made progress. The culprit was stopped, or was the one that waited for nobody."]],
  ["network", ["Network fault", "Collectives failed, never ended or crawled, and no rank was at fault."]],
  ["node_lost", ["Node lost", "A node's agent was gone, or fell silent."]],
  ["preempted", ["Preemption", "A node gave notice that it is going away."]],
  ["device", ["Device fault", "NVML or the known-answer test found a fault in a device."]],
  ["straggler", ["Straggler", "A rank computed for much longer than others like it."]],
  ["corruption", ["Corruption", "State changed between updates, failed its checksum, or differed in a replay."]],
  ["non_finite", ["Non-finite step", "The loss or gradient norm was NaN or infinite. The update was not applied."]],
  ["out_of_memory", ["Out of memory", "An allocation failed, or the kernel killed a trainer for its memory."]],
  ["user_error", ["Error in the job", "A trainer raised an exception that does not point to hardware."]],
]);

export const causeName = (cause) => CAUSES.get(cause)?.[0] ?? words(cause);
// `step` is the last that was completed, and `at_step` the one that the fault's message names.
export const faultTitle = (fault) => `${causeName(fault.cause)} at step ${whole(fault.at_step ?? fault.step)}`;
export const causeMeaning = (cause) => CAUSES.get(cause)?.[1];

export class Story {
  events = [];
  /** {number, fault, isFinding, aftermath, ending}. Events are only ever added, so the numbers never change. */
  incidents = [];
  #open = [];
  #cursor = null;

  constructor(jobId) {
    this.path = `/v1/jobs/${jobId}/events`;
  }

  async readOn() {
    let page;
    do {
      page = await get(this.path, { kind: KINDS, cursor: this.#cursor, limit: 1000 });
      this.#cursor = page.last ?? this.#cursor;
      for (const event of page.items) this.#add(event);
    } while (page.next);
  }

  #add(event) {
    this.events.push(event);
    if (STEERING.includes(event.kind)) return;
    this.#open = this.#open.filter((incident) => follow(incident, event));
    if (event.kind !== "fault") return;
    const number = this.incidents.length + 1;
    const incident = { number, fault: event, isFinding: mayBeFinding(event), aftermath: [], ending: null };
    this.incidents.push(incident);
    this.#open.push(incident);
  }
}

/** A slow rank, a bad device that no rank is on, or a damaged snapshot may be found while the training goes on. */
function mayBeFinding({ cause, rank, evidence }) {
  const isOfSnapshot = cause === "corruption" && !evidence?.suspects;
  return cause === "straggler" || (rank === null && (cause === "device" || isOfSnapshot));
}

/** Adds the event if it belongs to the incident. True if later ones may too. */
function follow(incident, event) {
  if (incident.isFinding) {
    const isSoon = event.time - incident.fault.time < ANSWER_SECONDS;
    const isInterrupted = incident.fault.cause === (event.kind === "leaving" ? "straggler" : "corruption");
    if (["recovered", "leaving"].includes(event.kind) && isInterrupted) incident.isFinding = false;
    else if (!(isSoon && ["resized", "moved", "quarantined"].includes(event.kind))) return false;
  }
  incident.aftermath.push(event);
  if (ENDINGS.includes(event.kind)) incident.ending = event;
  return !incident.ending;
}

export const recoveryOf = ({ ending }) => (ending?.kind === "recovered" ? ending : null);

export const isOngoing = ({ isFinding, ending }, job) => !ending && !isFinding && isActive(job);

export function outcomeBadge(incident, job) {
  const kind = incident.ending?.kind;
  if (kind === "recovered") return badge("good", "check", "Recovered");
  if (kind === "started") return badge("good", "check", "Restarted");
  if (kind) return badge(kind === "failed" ? "bad" : "plain", kind === "failed" ? "cross" : "info", `Job ${kind}`);
  if (isOngoing(incident, job)) return badge("warn", "again", "Recovering");
  return badge("plain", "info", incident.isFinding ? "Trained on" : "Not recovered");
}
