// The cluster at a glance: its figures, who holds it, and a map of its racks.

import { h } from "../core/dom.js";
import { count, percent, shortId, whole } from "../core/format.js";
import { jobLink } from "../core/links.js";
import { card, figure, stackedBar, swatch } from "../parts/panels.js";
import { deviceCell, deviceState, needsAttention, rackOf } from "./devices.js";

const MOST_DEVICES_DRAWN = 2048; // beyond that, a cell is a node
const MOST_HOLDERS_NAMED = 20;
const UNHELD = { idle: "Idle", closed: "Closed to jobs", quarantined: "Quarantined" };

export function overview(nodes, holders, waitingJobs, find) {
  const tally = { busy: 0, idle: 0, closed: 0, quarantined: 0 };
  for (const node of nodes) for (const device of node.devices) tally[deviceState(node, device)] += 1;
  const total = tally.busy + tally.idle + tally.closed + tally.quarantined;
  const troubled = nodes.filter(needsAttention).length;
  const kinds = new Set(nodes.map((node) => node.gpu ?? "CPU"));
  const isDense = total > MOST_DEVICES_DRAWN;
  return [
    h(
      "dl.figures",
      figure("Nodes", whole(nodes.length), troubled ? `${whole(troubled)} not fully in service` : "all in service"),
      figure("Devices", whole(total), kinds.size === 1 ? [...kinds][0] : count(kinds.size, "kind")),
      figure("In use", percent(tally.busy / total), `${count(tally.busy, "device")}, ${count(holders.size, "job")}`),
      figure("Idle", whole(tally.idle), `${count(waitingJobs, "job")} waiting`),
      figure("Closed", whole(tally.closed), "cordoned or drained"),
      figure("Quarantined", whole(tally.quarantined), "until a retest or an uncordon", tally.quarantined > 0 && "bad"),
    ),
    card(
      "Allocation",
      h("span.muted", `Each cell is a ${isDense ? "node" : "device"}`),
      allocation(holders, tally),
      h("div.racks", { class: isDense && "dense", "aria-hidden": "true" }, racks(nodes, holders, isDense, find)),
    ),
  ];
}

function allocation(holders, tally) {
  const largestFirst = [...holders.values()].sort((one, other) => other.devices - one.devices);
  const held = largestFirst.map(({ id, name, devices, colour }) => ({ id, label: name, amount: devices, colour }));
  const unheld = Object.entries(UNHELD).map(([kind, label]) => ({ label, kind, amount: tally[kind] }));
  const entry = ({ id, label, amount, colour, kind }) => {
    const name = id ? h("a", { href: jobLink(id) }, label) : label;
    return h("li", { key: id }, swatch(colour, kind), name, h("b", whole(amount)));
  };
  const unnamed = held.length - MOST_HOLDERS_NAMED;
  const more = unnamed > 0 && h("li.muted", `and ${count(unnamed, "smaller job")}`);
  return [
    stackedBar([...held, ...unheld]),
    h("ul.legend", held.slice(0, MOST_HOLDERS_NAMED).map(entry), more, unheld.map(entry)),
  ];
}

// For the eye and the mouse. The table of nodes gives the same in words.
function racks(nodes, holders, isDense, find) {
  const tile = (node) => {
    const devices = isDense ? [mostTelling(node)] : node.devices;
    const cells = devices.map((device) => deviceCell(node, device, holders));
    for (const cell of cells) cell.title = `${shortId(node.id)}, ${cell.title}`;
    const name = !isDense && h("code", shortId(node.id));
    return h("div.tile", { key: node.id, onclick: () => find(node.id) }, name, h("div.cells", cells));
  };
  return [...Map.groupBy(nodes, rackOf)].map(([name, members]) =>
    h(
      "div.rack",
      { key: name },
      h("h3", name || "No rack label", h("span.muted", count(members.length, "node"))),
      h("div.tiles", members.map(tile)),
    ),
  );
}

function mostTelling(node) {
  return Object.keys(node.quarantined)[0] ?? Object.keys(node.holders)[0] ?? node.devices[0];
}
