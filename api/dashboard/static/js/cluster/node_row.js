// A node in the table, and what an admin may do to it.

import { post } from "../core/api.js";
import { h } from "../core/dom.js";
import { shortDevice, shortId } from "../core/format.js";
import { jobLink, nodeLink } from "../core/links.js";
import { isAdmin } from "../core/rights.js";
import { ask } from "../parts/dialogs.js";
import { swatch } from "../parts/panels.js";
import { attempt } from "../parts/toasts.js";
import { deviceCell, hasQuarantine, nodeBadge, rackOf } from "./devices.js";

export const nodeHeadings = () => ["Node", "Health", "Rack", "Devices", "Held by", isAdmin() ? "Actions#" : ""];

export function nodeRow(node, holders, changed) {
  const labels = Object.entries(node.labels).map((pair) => pair.join("=")).join("\n");
  const held = Map.groupBy(Object.values(node.holders), (id) => holders.get(id));
  const holding = ([{ id, name, colour }, devices]) =>
    h("li", { key: id }, swatch(colour), h("a", { href: jobLink(id) }, name), h("b", devices.length));
  const name = h("a", { href: nodeLink(node.id) }, h("code.strong", { title: node.id }, shortId(node.id)));
  return h(
    "tr",
    { key: node.id },
    h("td", name, h("small", node.address)),
    h("td.health", nodeBadge(node), quarantines(node)),
    h("td", { title: labels }, rackOf(node) || h("span.muted", "–"), node.spot && h("span.tag", "spot")),
    h(
      "td",
      h("div.cells", node.devices.map((device) => deviceCell(node, device, holders))),
      h("small", `${node.devices.length} × ${node.gpu ?? "CPU"}`),
    ),
    h("td", held.size ? h("ul.legend", [...held].map(holding)) : h("span.muted", "–")),
    h("td", isAdmin() && h("div.actions", nodeButtons(node, changed))),
  );
}

function quarantines(node) {
  const byReason = Map.groupBy(Object.keys(node.quarantined), (device) => node.quarantined[device]);
  return [...byReason].map(([reason, devices]) => {
    const which = devices.length === node.devices.length ? "All devices" : devices.map(shortDevice).join(", ");
    return h("small.quarantine", h("strong", `${which}: `), reason || "quarantined");
  });
}

const actOn = (node, action, body) => post(`/v1/nodes/${encodeURIComponent(node.id)}/${action}`, { body });

function button(label, subject, onclick) {
  const properties = { "aria-label": `${label} ${subject}`, "aria-disabled": !onclick && "true" };
  return h("button.button.small", { ...properties, onclick: onclick || null }, label);
}

/** For one device, or for all that is quarantined on the node. */
export function retestButton(node, changed, device) {
  const name = device ? shortDevice(device) : shortId(node.id);
  const retest = () => actOn(node, "retest", JSON.stringify({ device })).then(changed);
  const success = `The retest of ${name} has begun. The node's history will show the result.`;
  return button("Retest", name, hasQuarantine(node) && (() => attempt(retest, success)));
}

export function nodeButtons(node, changed) {
  const name = shortId(node.id);
  const act = (action) => actOn(node, action).then(changed);
  const cordon = () => attempt(() => act("cordon"), `Node ${name} gets no more jobs.`);
  const drain = () =>
    ask({
      title: `Drain node ${name}?`,
      text: "Its jobs finish their step and leave. It gets no more until it is uncordoned.",
      confirm: "Drain the node",
      dismiss: "Leave it",
      isHarmful: true,
      action: () => act("drain"),
      success: `Node ${name} gets no more jobs, and its jobs leave.`,
    });
  const reopening = { action: () => act("uncordon"), success: `Node ${name} is open to jobs.` };
  const uncordon = () =>
    hasQuarantine(node)
      ? ask({
          title: `Uncordon node ${name}?`,
          text: "This also lifts its quarantine with no test, so jobs will get the devices that failed.",
          confirm: "Lift the quarantine",
          dismiss: "Leave it",
          isHarmful: true,
          ...reopening,
        })
      : attempt(reopening.action, reopening.success);
  const isOpen = node.state === "ready";
  const buttons = [
    ["Cordon", isOpen && cordon],
    ["Drain", (isOpen || node.state === "cordoned") && drain],
    ["Uncordon", (hasQuarantine(node) || ["cordoned", "draining", "drained"].includes(node.state)) && uncordon],
  ];
  return [...buttons.map(([label, onclick]) => button(label, name, onclick)), retestButton(node, changed)];
}
