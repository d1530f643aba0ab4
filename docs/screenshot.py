"""Writes dashboard.png from a real run on two local Ray nodes, with a trainer killed on the way.

Usage: make screenshot
"""

import os
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from everstep.api.client import Client
from everstep.service.spec.loading import load_spec
from tests.support.browser import Dashboard, launch_chromium
from tests.support.specs import ROOT, wait_for
from tests.support.system import TOKEN, Run, Service

PICTURE = Path(__file__).with_name("dashboard.png")
STEPS, FAULT_STEP, PICTURE_STEP = 2000, 110, 280  # long enough to be running still when the picture is taken
PATIENCE_SECONDS = 600


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="everstep-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        isolate(folder)
        with Service(folder, "--host", "127.0.0.1", "--nodes", 2, "--devices-per-node", 1) as service:
            wait_for(lambda: len(service.client.nodes()) == 2, "both nodes")
            run = submit(service.client, folder)
            wait_for_step(run, FAULT_STEP)
            run.act("drill", kind="kill", rank=1)
            run.wait_for_event("recovered")
            wait_for_step(run, PICTURE_STEP)
            take_picture(service.client.url, run.id)
            service.client.cancel(run.id)
            run.wait_for_state("cancelled")
            service.process.terminate()  # so that it stops its Ray in order
            service.wait()
    print(f"Wrote {PICTURE}")


def isolate(folder: Path) -> None:
    """Keeps the run on CPUs and loopback, and away from the user's own service, database and cache."""
    for name in [name for name in os.environ if name.startswith(("EVERSTEP_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(
        EVERSTEP_HOME=str(folder / "home"),
        EVERSTEP_CACHE=str(folder / "cache"),
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
    )


def submit(client: Client, folder: Path) -> Run:
    output = folder / "first-run"
    settings = [f"output={output}", f"train.steps={STEPS}", "train.warmup_steps=15", "resources.devices=2"]
    spec = load_spec(ROOT / "examples/first-run.yaml", settings)
    return Run(str(output), client, client.submit(spec.plain())["id"])


def wait_for_step(run: Run, step: int) -> None:
    def is_reached() -> bool:
        job = run.job()
        assert job["state"] != "failed", job["reason"]
        time.sleep(0.5)  # quicker polling would slow the steps in the picture
        return job["step"] >= step

    wait_for(is_reached, f"step {step}", PATIENCE_SECONDS)


def take_picture(url: str, job_id: str) -> None:
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        dashboard = Dashboard(browser, url, viewport={"width": 1440, "height": 1000}, color_scheme="dark")
        dashboard.log_in(TOKEN, f"/jobs/{job_id}")
        expect(dashboard.state).to_have_text("Running")
        expect(dashboard.fault_marks().first).to_be_attached()
        expect(dashboard.region("Incidents")).to_contain_text("Recovered")
        expect(dashboard.region("Gradient norm").locator(".js-line").last).to_be_attached()
        picture = dashboard.page.screenshot(animations="disabled")
        browser.close()
    assert not dashboard.offences, dashboard.offences
    PICTURE.write_bytes(picture)


if __name__ == "__main__":
    main()
