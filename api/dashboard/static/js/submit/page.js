// Writing a spec, which is checked as it is typed.

import { get, post } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import * as drafts from "../core/drafts.js";
import { compact, whole } from "../core/format.js";
import { jobLink, rememberFilters } from "../core/links.js";
import { maySubmit } from "../core/rights.js";
import { toYaml } from "../core/yaml.js";
import { setTitle } from "../frame.js";
import { card, facts } from "../parts/panels.js";
import { failure, loading, nothing, notice } from "../parts/placeholders.js";
import { attempt } from "../parts/toasts.js";
import { editor } from "./editor.js";
import { reference } from "./reference.js";

const PAUSE_MS = 400;
const AS_YAML = { "Content-Type": "application/yaml" };
const EXAMPLE = `name: tutor
model: HuggingFaceTB/SmolLM2-135M  # a hub id, or a folder that the service sees
data:
  train: sample:python-stdlib      # a file, a folder, a glob or an s3:// URL
  seq_len: 256
train:
  steps: 200
  global_batch_size: 8
resources:
  devices: {min: 1, max: 4}        # or a number, or auto
`;

// crypto.randomUUID exists only over HTTPS.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function submitPage({ signal, query }) {
  setTitle("Submit a job");
  if (!maySubmit()) return { element: nothing("A viewer cannot submit jobs", "Ask an admin for the role of user.") };
  const verdict = h("div.verdict", { id: "verdict", role: "status" });
  const fields = h("div", loading());
  const button = h("button.button.primary", { onclick: submit }, "Submit");
  const example = h("button.button.small", { onclick: () => spec.replace(EXAMPLE) }, "Start from an example");
  const spec = editor({ changed, submitted: submit });
  // Each edit has a key of its own. It tells stale answers apart, and makes a repeated submission harmless.
  let key, timer;
  let draft = drafts.read("submit") ?? "";

  function changed(text) {
    [draft, key] = [text, newKey()];
    drafts.keep("submit", text);
    clearTimeout(timer);
    example.hidden = Boolean(text.trim());
    if (example.hidden) timer = setTimeout(check, PAUSE_MS, key);
    const hint = example.hidden ? [h("span.spinner"), "Checking…"] : "The spec is checked here as you type.";
    patch(verdict, h("p.waiting", hint));
  }

  function refuse(error) {
    const message = error.message.replace(/^the body line/, "Line").replace(/^the (body|spec)/, "The spec");
    patch(verdict, notice("bad", message));
    spec.pointAt(message);
  }

  async function check(edit) {
    try {
      const found = await post("/v1/validate", { body: draft, headers: AS_YAML });
      if (edit === key) patch(verdict, approval(found));
    } catch (error) {
      if (edit !== key || signal.aborted) return;
      refuse(error);
      if (error.isOutage) timer = setTimeout(check, 5 * PAUSE_MS, edit);
    }
  }

  async function submit() {
    if (button.ariaDisabled) return;
    clearTimeout(timer);
    button.ariaDisabled = "true";
    const edit = key;
    try {
      const job = await post("/v1/jobs", { body: draft, headers: { ...AS_YAML, "Idempotency-Key": edit } });
      if (signal.aborted) return;
      drafts.keep("submit", "");
      location.hash = jobLink(job.id);
    } catch (error) {
      if (edit === key) refuse(error);
    } finally {
      button.ariaDisabled = null;
    }
  }

  spec.replace(draft);
  if (query.get("like") || query.get("fork")) {
    attempt(async () => {
      const text = await specNamedBy(query);
      if (signal.aborted) return;
      spec.replace(text);
      rememberFilters("#/submit", {}); // or a reload would put that spec in place of its edits
    });
  }
  get("/v1/schema").then(reference, failure).then((content) => patch(fields, content));
  signal.addEventListener("abort", () => clearTimeout(timer));
  const footer = h("footer.pager", h("span.muted", "YAML or JSON. Ctrl+Enter submits."), button);
  const left = h("section.card.flush", h("header", h("h2", "Spec"), example), spec.element, footer);
  const right = h("div.stack", card("Check", null, verdict), card("Fields", null, fields));
  return { element: h("div.stack", h("div.heading", h("h1", "Submit a job")), h("div.columns", left, right)) };
}

async function specNamedBy(query) {
  const path = `/v1/jobs/${encodeURIComponent(query.get("fork") || query.get("like"))}`;
  const [job, spec] = await Promise.all([
    get(path),
    get(`${path}/draft`, { fork: query.has("fork"), step: query.get("step"), generation: query.get("generation") }),
  ]);
  const kinship = query.has("fork") ? `A fork, after step ${spec.fork_from.step}, of` : "A new job like";
  return `# ${kinship} ${job.name} (${job.id}).\n${toYaml(spec)}\n`;
}

function approval({ output, parameters, data_files: files, resumes, notes, would_wait: wait }) {
  return [
    wait
      ? notice("warn", `This spec has no error, but its job cannot start. ${wait}`)
      : notice("good", "This spec is valid."),
    ...notes.map((note) => notice("warn", note)),
    facts([
      ["Parameters", parameters > 0 && compact(parameters)],
      ["Data files", files > 0 && whole(files)],
      ["Output", h("code", output)],
      ["Run", resumes ? "Resumes the run in that output" : "Starts afresh"],
    ]),
  ];
}
