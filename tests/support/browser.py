"""The dashboard in a real Chromium."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => reportViolation(`${event.blockedURI} ${event.sourceFile}`))
"""
_PATIENCE_MS = 30_000


class Dashboard:
    """A browser profile of its own. `offences` are page errors, CSP violations and requests to other hosts."""

    def __init__(self, browser, url, **options):
        self.url, self.offences = url, []
        self.context = browser.new_context(**{"viewport": {"width": 1440, "height": 900}} | options)
        self.context.set_default_timeout(_PATIENCE_MS)
        self.context.expose_function("reportViolation", lambda what: self.offences.append(f"the CSP forbids {what}"))
        self.context.add_init_script(_REPORT_VIOLATIONS)
        self.context.on("request", self._note_request)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.offences.append(error.stack or error.message))

    def go(self, route):
        self.page.goto(f"{self.url}/#{route}")

    def log_in(self, token, route="/jobs"):
        self.go(route)
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")
        expect(self.button("Log out")).to_be_visible()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=isinstance(name, str))

    def region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    @property
    def state(self):
        """Of the job whose page is open."""
        return self.page.get_by_role("status", name="State")

    def write_spec(self, text):
        """Gives the element that holds the verdict."""
        self.page.get_by_label("Job spec").fill(text)
        return self.region("Check")

    def submit(self):
        """Gives the id of the job, whose page is then open."""
        self.button("Submit").click()
        expect(self.page).to_have_url(re.compile(r"#/jobs/\w+$"))
        return self.page.url.rpartition("/")[2]

    def curve(self, title):
        """Its steps and their values, once it is drawn."""
        chart = self.region(title)
        expect(chart.locator(".js-line").last).to_be_attached()
        return chart.get_by_role("img").first.evaluate("({data}) => [data.at(-2).x, data.at(-2).y]")

    def fault_marks(self):
        return self.region("Loss").locator(".xy2 .point")

    def open_incident(self, cause):
        """From the job's page. Gives the element that says what broke."""
        self.region("Incidents").get_by_role("link", name=re.compile(f"^{cause} at step")).click()
        return self.region("What broke")

    def cancel_job(self):
        self.button("Cancel").click()
        self.button("Cancel the job").click()
        expect(self.page.get_by_role("dialog")).to_have_count(0)

    def _note_request(self, request):
        target = urlsplit(request.url)
        if target.scheme not in ("data", "blob") and target.netloc != urlsplit(self.url).netloc:
            self.offences.append(f"a request went to {request.url}")


def launch_chromium(playwright):
    expect.set_options(timeout=_PATIENCE_MS)
    return playwright.chromium.launch(executable_path=program("chromium"), args=_QUIET)


# For a module only, as Playwright keeps an event loop running in the thread that starts it.
@pytest.fixture(scope="module", name="chromium")
def chromium_fixture():
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        yield browser
        browser.close()


@pytest.fixture(name="browse")
def browse_fixture(chromium):
    """Opens a Dashboard on a service's URL. Any offence fails the test."""
    opened = []

    def browse(url, **options):
        opened.append(Dashboard(chromium, url, **options))
        return opened[-1]

    yield browse
    for dashboard in opened:
        dashboard.context.close()
    assert not [offence for dashboard in opened for offence in dashboard.offences]
