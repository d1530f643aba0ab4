// Where a job stands, as every page shows it.

import { h } from "../core/dom.js";
import { words } from "../core/format.js";
import { badge } from "../parts/panels.js";

export const ACTIVE_STATES = ["queued", "starting", "running", "recovering"];

const LOOKS = {
  queued: ["plain", "clock"],
  starting: ["info", "clock"],
  running: ["info", "play"],
  recovering: ["warn", "again"],
  suspended: ["plain", "pause"],
  succeeded: ["good", "check"],
  failed: ["bad", "cross"],
  cancelled: ["plain", "barred"],
};

export const isActive = (job) => ACTIVE_STATES.includes(job.state);
export const isStopping = (job) => isActive(job) && job.wish !== "run";
export const faultCount = (job) => Object.values(job.faults).reduce((sum, number) => sum + number, 0);
export const heldDevices = (job) => (isActive(job) && job.state !== "queued" ? job.devices : job.held_devices);

export function stateBadge(job) {
  if (isStopping(job)) return badge("warn", "clock", job.wish === "cancel" ? "Cancelling" : "Suspending");
  return badge(...LOOKS[job.state], words(job.state));
}

export function progressBar(job) {
  if (!job.total_steps) return null;
  const share = Math.min(100, (100 * job.step) / job.total_steps);
  const properties = { role: "progressbar", "aria-label": "Steps completed", "aria-valuenow": Math.floor(share) };
  return h("div.progress", { ...properties, class: LOOKS[job.state][0] }, h("span", { style: `width: ${share}%` }));
}
