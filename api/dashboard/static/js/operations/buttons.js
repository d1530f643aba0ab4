// The operations that steer a run, and those that have been asked for and are not done yet.

import { post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { maySteer, maySubmit } from "../core/rights.js";
import { ask } from "../parts/dialogs.js";
import { icon } from "../parts/icons.js";
import { attempt } from "../parts/toasts.js";
import { askToDownload } from "./download.js";
import { askToRollBack } from "./rollback.js";
import { askToUpdate } from "./update.js";

export const forkLink = (job, step, generation) => withQuery("#/submit", { fork: job.id, step, generation });

/** `changed` is called after each act. */
export function operationsBar(job, changed) {
  const { hasModel } = job;
  const isTraining = ["running", "recovering"].includes(job.state);
  const act = (route, body) =>
    post(`/v1/jobs/${job.id}/${route}`, { body: body && JSON.stringify(body) }).then(changed);
  const save = () => attempt(() => act("checkpoints"), `Job ${job.name} will save its next step.`);
  const pending = ({ id, kind, user }) => h("li", { key: id }, h("span.spinner"), `${user}'s ${kind} is under way`);
  return h(
    "div.operations",
    h("ul.legend", { "aria-label": "Operations under way" }, job.acts.map(pending)),
    h(
      "div.actions",
      maySteer(job) && [
        hasModel && button("edit", "Update", () => attempt(() => askToUpdate(job, act))),
        hasModel && button("back", "Roll back", () => attempt(() => askToRollBack(job, changed))),
        hasModel && button("download", "Download", () => attempt(() => askToDownload(job))),
        button("save", "Save a checkpoint", isTraining && save),
        hasModel && button("clock", "Profile", isTraining && (() => askToProfile(job, act))),
      ],
      hasModel && maySubmit() && h("a.button.small", { href: forkLink(job) }, icon("fork"), "Fork"),
    ),
  );
}

function button(iconName, label, onclick) {
  const properties = { key: label, onclick: onclick || null, "aria-disabled": !onclick && "true" };
  return h("button.button.small", properties, icon(iconName), label);
}

function askToProfile(job, act) {
  const steps = h("input", { type: "number", min: 1, max: 20, required: true, value: 2 });
  ask({
    title: `Profile ${job.name}`,
    text: "It records its next steps on the nodes of its first ranks. The trace then appears among its events.",
    fields: h("div.fields", h("label", "Steps to record", steps)),
    confirm: "Record them",
    dismiss: "Not now",
    action: () => act("profiles", { steps: steps.valueAsNumber }),
    success: `Job ${job.name} is being profiled.`,
  });
}
