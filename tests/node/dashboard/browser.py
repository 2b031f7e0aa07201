"""Headless Chromium, which can reach this machine's loopback address and nothing else."""

import asyncio
import base64
import io
import os
from contextlib import contextmanager

from pypdf import PdfReader
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from tests.programs import require

REBOUND = "rebound.test"
"""A stranger's name that now points at loopback."""
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    f"--host-resolver-rules=MAP {REBOUND} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium", "install Debian's chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, Selenium neither looks for one online nor reports its use.
    service = webdriver.ChromeService(require("chromedriver", "install Debian's chromium-driver"))
    with webdriver.Chrome(options, service) as driver:
        yield Browser(driver)


class Browser:
    """Each call waits on a thread, since the dashboard answers on the test's event loop."""

    def __init__(self, driver):
        self.driver = driver

    async def open(self, address):
        await asyncio.to_thread(self.driver.get, address)

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.driver.execute_script, script, *arguments)

    async def text(self, selector="body"):
        return await self.run("return document.querySelector(arguments[0])?.innerText", selector)

    async def until(self, selector, wanted):
        """Wait until the element shows this text, or with None until it shows nothing."""
        script = "e = document.querySelector(arguments[0]); return e && !e.hidden && e.innerText"

        def is_there(driver):
            text = driver.execute_script(script, selector)
            return not text if wanted is None else wanted in (text or "")

        wait = WebDriverWait(self.driver, 90, 0.2)
        await asyncio.to_thread(wait.until, is_there, f"{selector} never showed {wanted!r}")

    async def click(self, text):
        await asyncio.to_thread(lambda: self.driver.find_element("partial link text", text).click())

    async def screen(self, width, height=800, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        colours = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        command = self.driver.execute_cdp_cmd
        await asyncio.to_thread(command, "Emulation.setDeviceMetricsOverride", size)
        await asyncio.to_thread(command, "Emulation.setEmulatedMedia", colours)

    async def printed(self, width, height):
        """The text of each page of a PDF, on paper of so many inches."""
        paper = {"paperWidth": width, "paperHeight": height}
        pdf = await asyncio.to_thread(self.driver.execute_cdp_cmd, "Page.printToPDF", paper)
        pages = PdfReader(io.BytesIO(base64.b64decode(pdf["data"]))).pages
        return [page.extract_text() for page in pages]

    async def complaints(self):
        """What the console has logged since the last call: script errors, blocked content."""
        return [line["message"] for line in await asyncio.to_thread(self.driver.get_log, "browser")]
