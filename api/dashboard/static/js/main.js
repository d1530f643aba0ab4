// Learns who is logged in, and then shows the page that the URL's fragment names.

import { nodePage } from "./cluster/node_page.js";
import { clusterPage } from "./cluster/page.js";
import { get } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { poll } from "./core/poll.js";
import { me } from "./core/rights.js";
import { diskPage } from "./disk/page.js";
import { showFrame, showSection, setTitle } from "./frame.js";
import { incidentPage } from "./incident/page.js";
import { jobPage } from "./job/page.js";
import { jobsPage } from "./jobs/page.js";
import { failure, loading, nothing } from "./parts/placeholders.js";
import { planPage } from "./plan/page.js";
import { submitPage } from "./submit/page.js";

// A page gets {signal, id, query} and gives {element, show}. It stays, and is shown the new `part`, while `id` does.
const ROUTES = [
  [/^\/(jobs\/?)?$/, "jobs", jobsPage],
  [/^\/jobs\/(?<id>[\w-]+)\/incidents\/(?<part>[1-9]\d*)$/, "jobs", incidentPage],
  [/^\/jobs\/(?<id>[\w-]+)(\/(?<part>events|checkpoints|logs|spec)?)?$/, "jobs", jobPage],
  [/^\/cluster$/, "cluster", clusterPage],
  [/^\/nodes\/(?<id>[\w-]+)$/, "cluster", nodePage],
  [/^\/disk$/, "disk", diskPage],
  [/^\/plan$/, "plan", planPage],
  [/^\/submit$/, "submit", submitPage],
  [/(?:)/, null, missingPage],
];

const main = document.getElementById("main");
let current = null;

function missingPage() {
  setTitle("No such page");
  return { element: nothing("There is no such page", h("a", { href: "#/jobs" }, "Go to the jobs")) };
}

function route() {
  const [path, search] = location.hash.slice(1).split("?");
  const [pattern, section, build] = ROUTES.find(([candidate]) => candidate.test(path || "/"));
  const { id, part } = pattern.exec(path || "/").groups ?? {};
  const query = new URLSearchParams(search);
  if (!(current?.page.show && current.build === build && current.id === id)) {
    const isFirst = current === null;
    const life = new AbortController();
    current?.life.abort();
    current = { build, id, life, page: build({ signal: life.signal, id, query }) };
    main.replaceChildren(current.page.element);
    showSection(section);
    scrollTo(0, 0);
    if (!isFirst) main.focus({ preventScroll: true });
  }
  current.page.show?.(part, query);
}

/** It goes on for as long as the tab is open, so every page notices an outage, and a change of the login or the role. */
async function followUser() {
  const { user } = await get("/v1/me");
  if (JSON.stringify(user) === known) return;
  known = JSON.stringify(user);
  Object.assign(me, user);
  showFrame();
  current &&= { life: current.life, page: {} }; // so that its page is built anew
  addEventListener("hashchange", route);
  route();
}

let known = null;
patch(main, loading());
poll(new AbortController().signal, followUser, (error) => error && !known && patch(main, failure(error)));
