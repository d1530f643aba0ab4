// What each node and device is doing, and how that looks.

import { h } from "../core/dom.js";
import { shortDevice, words } from "../core/format.js";
import { badge, colourOf } from "../parts/panels.js";

const NODE_LOOKS = {
  ready: ["good", "check"],
  cordoned: ["warn", "barred"],
  draining: ["warn", "leave"],
  drained: ["warn", "barred"],
  preempted: ["warn", "clock"],
  quarantined: ["bad", "alert"],
};

export const hasQuarantine = (node) => Object.keys(node.quarantined).length > 0;
export const needsAttention = (node) => node.state !== "ready" || hasQuarantine(node);
export const rackOf = (node) => [node.zone, node.rack].filter(Boolean).join(" / ");

export function nodeBadge(node) {
  if (node.state === "ready" && hasQuarantine(node)) return badge("bad", "alert", "Degraded");
  return badge(...(NODE_LOOKS[node.state] ?? ["plain", "info"]), words(node.state));
}

/** Quarantined, busy, closed or idle. */
export function deviceState(node, device) {
  if (device in node.quarantined) return "quarantined";
  if (device in node.holders) return "busy";
  return node.state === "ready" ? "idle" : "closed";
}

/** By id, the jobs that hold devices. They are coloured by age, so that a new job changes no colour. */
export function holdersOf(nodes, newestJobsFirst) {
  const holders = new Map(newestJobsFirst.toReversed().map(({ id, name }) => [id, { id, name, devices: 0 }]));
  for (const node of nodes) {
    for (const [device, id] of Object.entries(node.holders)) {
      if (!holders.has(id)) holders.set(id, { id, name: id, devices: 0 });
      if (deviceState(node, device) === "busy") holders.get(id).devices += 1;
      holders.get(id).holds = true;
    }
  }
  const holding = [...holders.values()].filter((holder) => holder.holds);
  return new Map(holding.map((holder, index) => [holder.id, { ...holder, colour: colourOf(index) }]));
}

export function deviceCell(node, device, holders) {
  const state = deviceState(node, device);
  const holder = state === "busy" && holders.get(node.holders[device]);
  const title = `${shortDevice(device)}: ${holder ? holder.name : state}`;
  return h("span.swatch", { class: state, title, style: holder && `--colour: ${holder.colour}` });
}
