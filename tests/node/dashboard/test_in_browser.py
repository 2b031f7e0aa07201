"""The dashboard and the report in Chromium, against live federations."""

import dataclasses
import re
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from fedjury.node.admin.commands import ApproveJob
from fedjury.node.admin.operator import Operator
from fedjury.node.config.settings import Access
from fedjury.node.dashboard.server import serving_dashboard
from fedjury.node.harness import DIGITS, Site, digit_sites, over_sockets
from fedjury.node.launcher import homes
from fedjury.node.store.history import final_figures
from fedjury.roles.attacks.sites import LyingTester
from fedjury.roles.workloads.classifier import summary
from tests.contracts.networks import anvil
from tests.node.audit.runs import fedjury
from tests.node.dashboard.browser import REBOUND
from tests.node.dashboard.made_up import around

SCRIPT = "<script>window.pwned=1</script><img src=x onerror=pwned=1>"
VIEWS = ("Overview", "Sites", "Quality", "Lineage", "Ledger")
OVERFLOW = "return document.documentElement.scrollWidth - innerWidth"

CLIPPED = """return [...document.querySelectorAll("main bdi, main td")]
  .filter((e) => e.clientWidth && e.scrollWidth > e.clientWidth + 1).map((e) => e.innerText)"""

# The least contrast between any text and the first opaque background behind it, as WCAG has it.
CONTRAST = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
const rgba = (colour) => {
  pen.clearRect(0, 0, 1, 1);
  pen.fillStyle = colour;
  pen.fillRect(0, 0, 1, 1);
  return [...pen.getImageData(0, 0, 1, 1).data];
};
const linear = (c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
const behind = (e) => {
  const colour = rgba(getComputedStyle(e).backgroundColor);
  return colour[3] ? colour : behind(e.parentElement);
};
const ratios = [...document.querySelectorAll("body *")]
  .filter((e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim()))
  .map((e) => light(rgba(getComputedStyle(e).color)) / light(behind(e)));
return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
"""


class Attacker(LyingTester):
    """Sends updates full of NaN, and adds noise to its reports."""

    def update(self, turn, base, trained):
        return {name: tensor * float("nan") for name, tensor in trained.items()}


@asynccontextmanager
async def dashboard(federation):
    name = federation.names[0]
    async with serving_dashboard(federation.homes[name], federation.nodes[name], "auto") as address:
        yield address


async def assert_harmless(browser, scripts):
    assert await browser.run("return window.pwned") is None
    assert await browser.run("return document.querySelectorAll('script, img').length") == scripts
    assert await browser.complaints() == []


async def test_an_open_page_follows_a_job_from_proposal_to_report(browser, tmp_path, capsys):
    sites = digit_sites(tmp_path, 4)
    sites[3] = dataclasses.replace(sites[3], name=SCRIPT, adversary=Attacker(), consents=False)
    await browser.screen(1280)
    async with over_sockets(sites, folder=tmp_path) as federation, dashboard(federation) as address:
        await browser.open(address)
        await browser.complaints()
        await browser.until("h1", "No job yet")
        await browser.run("window.neverReloaded = true")

        # The grace keeps the round waiting for a site that has stopped.
        draft = {"rounds": 4, "privacy": "open", "settings": DIGITS, "grace": 600, "figures": True}
        job = await federation.submit(name=SCRIPT, **draft)
        await browser.until("#now", f"Waiting for {SCRIPT}")
        await federation.stop("site-2")
        await Operator(federation.nodes[SCRIPT]).execute(ApproveJob(job.id))
        await browser.until("#now", "Waiting for site-2 offline")
        await browser.until("#now", "Round 1: training")

        # The page stays with the job that it shows, although a newer one waits at its end.
        await federation.submit(name="second", **draft)
        await federation.start("site-2")
        history = await federation.finish(job)
        await browser.until("#headline", "Finished")
        headline = f"The shared model is right {history.rounds[-1].accuracy:.1%} of the time"
        assert await browser.text("h1") == headline
        assert await browser.run("return window.neverReloaded")
        await browser.until("#now", None)
        findings = (await browser.text(".findings")).lower()
        assert history.final_test.verdict.excluded_testers[SCRIPT].lower() in findings
        assert f"accuses nobody: {SCRIPT}".lower() in findings

        store = federation.nodes["site-0"].store
        await federation.until(lambda: final_figures(store, job.id))
        first_row = "\t".join(map(str, final_figures(store, job.id).confusion[0]))
        commit = history.rounds[-1].commit.entry.transaction.hex()
        shown = (headline, "unused", first_row, history.model.hex(), commit)
        await browser.screen(360)
        for view, expected in zip(VIEWS, shown, strict=True):
            await browser.click(view)
            text = await browser.text("main")
            assert expected in text and SCRIPT in text, view
            assert await browser.run(OVERFLOW) <= 0, view
            await assert_harmless(browser, scripts=1)

        await browser.until("#jobs", "2 jobs")
        await browser.open(address)
        assert await browser.text("h1") == "This job is waiting for approval"
        await browser.run("document.querySelector('#jobs').open = true")
        await browser.click(job.id.hex()[:8])
        assert await browser.text("h1") == headline
        await browser.click("Jobs")
        assert "in use" in await browser.text("#runs")
        await browser.click("Ledger")
        assert "“second”" in await browser.text("main")
        await browser.click("Only this job")
        assert commit in await browser.text("main") and "“second”" not in await browser.text("main")
        saved = "return fetch(document.querySelector('.aside').href).then(r => r.text())"
        assert headline in await browser.run(saved)
        await browser.open("about:blank")

    home, file = federation.homes["site-1"], tmp_path / "report.html"
    refused = fedjury(capsys, "report", home.folder, "-o", home.config_file)
    assert refused.code == 1 and "not an earlier report" in refused.err
    assert home.config().listen
    assert fedjury(capsys, "report", home.folder, "-o", file).code == 0
    assert "waiting for approval" in file.read_text("utf-8")
    assert (fedjury(capsys, "report", home.folder, "-o", file, "--job", job.id.hex()[:8])).code == 0
    await browser.open(file.as_uri())
    await browser.run("document.querySelectorAll('details').forEach(d => d.open = true)")
    text = await browser.text("main")
    assert [expected for expected in shown if expected not in text] == []
    assert await browser.run("return performance.getEntriesByType('resource')") == []
    links = await browser.run("return [...document.links].map(a => a.getAttribute('href'))")
    targets = await browser.run(
        "return [...document.querySelectorAll('[id]')].map(e => '#' + e.id)"
    )
    assert set(links) <= set(targets) and len(targets) == len(set(targets))
    for scheme in ("light", "dark"):
        await browser.screen(360, scheme=scheme)
        assert await browser.run(CONTRAST) >= 4.5, scheme
    await assert_harmless(browser, scripts=0)


async def test_a_page_says_when_its_daemon_has_gone_and_recovers(browser):
    async with over_sockets([Site()]) as federation:
        async with dashboard(federation) as address:
            await browser.open(address)
        await browser.until("#gone", "does not answer")
        assert await browser.text("h1") == "No job yet"
        federation.nodes["site-0"].halted = "the chain forked"
        async with dashboard(federation):
            await browser.until("#gone", None)
            assert "The chain forked" in await browser.text("main > :first-child")
            await browser.open("about:blank")


async def test_a_page_shows_an_external_ledger_from_another_port_if_its_own_is_taken(
    browser, tmp_path, monkeypatch
):
    free = ("--base-fee=0", "--gas-price=0", "--disable-min-priority-fee")
    with anvil(tmp_path, bytes(20), *free) as url:
        monkeypatch.setattr(homes, "found", partial(homes.found, access=Access(1, url)))
        async with (
            over_sockets([Site()]) as federation,
            dashboard(federation) as usual,
            dashboard(federation) as address,
        ):
            assert address != usual
            await browser.open(f"{address}ledger")
            await browser.until("#entries", "Joined the federation")
            await browser.open("about:blank")


@pytest.mark.parametrize("count", [2, 30])
async def test_nothing_is_lost_on_a_phone_or_on_paper(browser, made_up, tmp_path, count):
    job, metrics = made_up(figures=True), {"accuracy": around(0.8123)}
    for _ in range(3):
        job.commit(
            quality=metrics,
            contributions={"a": around(0.0137)},
            credits={"a": 1234},
            reputation={"a": 0.87},
            site_quality={"a": {"accuracy": 0.6789}},
        )
    names = tuple(f"invasive ductal carcinoma, grade {k + 700}" for k in range(count))
    cells = np.arange(count**2).reshape(count, count) + 1122
    histograms = np.arange(summary.length(count) - count**2) ** 2 % 89
    figures = summary.figures([*cells.ravel().tolist(), *histograms.tolist()], names)
    job.store.save_item(job.job_entry.id, "figures", figures)
    file = tmp_path / "report.html"
    file.write_text(job.report(), "utf-8")

    def numbers(text):
        return Counter(
            re.findall(r"(?<!\w)\d[\d,.]*(?<=\d)(?!\w)", re.sub(r"\w{60,}|Show all \d+", "", text))
        )

    await browser.open(file.as_uri())
    await browser.screen(1280)
    papers = [await browser.printed(*inches) for inches in ((8.27, 11.69), (8.5, 11))]
    await browser.run("document.querySelectorAll('details').forEach(d => d.open = true)")
    desktop = numbers(await browser.text("main"))
    assert {"3,702", "67.9", "0.87", f"{figures.auc[1]:.3f}", f"{cells.max():,}"} <= {*desktop}
    await browser.screen(390)
    assert desktop - numbers(await browser.text("main")) == {}
    assert await browser.run(OVERFLOW) <= 0
    assert await browser.run(CLIPPED) == []
    for pages in papers:
        assert "81.2%" in pages[0]
        assert desktop - numbers("\n".join(pages)) == {}


async def test_another_page_can_neither_read_nor_frame_nor_rebind_it(browser):
    async def other_page(request):
        return web.Response(text="<p>another page</p>", content_type="text/html")

    reach = "return fetch(arguments[0], {mode: arguments[1]}).then(() => true, () => false)"
    frame = """
        const frame = Object.assign(document.createElement("iframe"), {src: arguments[0]});
        document.body.replaceChildren(frame);
        return new Promise((loaded) => (frame.onload = () => loaded()));
    """

    async def framed(address):
        await browser.run(frame, address)
        browser.driver.switch_to.frame(0)
        text = await browser.text()
        browser.driver.switch_to.default_content()
        return text

    async with (
        over_sockets([Site()]) as federation,
        dashboard(federation) as address,
        RawTestServer(other_page) as other,
    ):
        await browser.open(str(other.make_url("/")))
        assert "another page" in await framed("/")
        assert "site-0" not in await framed(address)
        for mode in ("cors", "no-cors"):
            assert await browser.run(reach, "/", mode)
            assert not await browser.run(reach, address, mode)
        await browser.open(address.replace("127.0.0.1", REBOUND))
        assert "by its IP address" in await browser.text()
        await browser.open(address)
        assert not await browser.run(reach, str(other.make_url("/")), "no-cors")
        await browser.open("about:blank")


async def test_a_hundred_long_names_fit_a_phone_and_fold_away(browser, made_up, tmp_path):
    sites = [f"{n:03}".ljust(64, "W") for n in range(100)]
    job = made_up(sites, name=sites[0])
    for _ in range(2):
        job.commit(
            quality={"accuracy": around(0.5)},
            contributions={site: around(0.01) for site in sites},
            held_out_trainers=dict.fromkeys(sites[-20:], "it harms"),
        )
    file = tmp_path / "report.html"
    file.write_text(job.report(), "utf-8")
    await browser.open(file.as_uri())
    for width in (320, 768, 1280):
        await browser.screen(width)
        assert await browser.run(OVERFLOW) <= 0, width
    shown = await browser.text("#contributions")
    assert [site for site in sites if site in shown] == sites[-20:]
    await browser.run("document.querySelector('#all-trainers').open = true")
    shown = await browser.text("#contributions")
    assert all(site in shown for site in sites)
