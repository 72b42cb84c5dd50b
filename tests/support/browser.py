"""Headless Chromium, and what a reader does with the report in it."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

_QUIET = ["disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update"]


@contextlib.contextmanager
def chromium():
    browser, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = ["headless", "window-size=1300,900", "host-resolver-rules=MAP * ~NOTFOUND", "disable-sync", *_QUIET]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        yield page


@contextlib.contextmanager
def report_page(browser):
    """No script may fail meanwhile, and nothing may be refused by the page's security policy."""
    yield ReportPage(browser)
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


class ReportPage:
    def __init__(self, browser):
        self.browser = browser

    def open(self, path):
        self.browser.get(f"file://{path}")

    def wait_until(self, holds):
        return WebDriverWait(self.browser, 60, poll_frequency=0.1).until(lambda _: holds())

    def texts(self, selector, within=None):
        script = "return [...(arguments[1] ?? document).querySelectorAll(arguments[0])].map(node => node.textContent)"
        return self.browser.execute_script(script, selector, within)

    def colours(self, selector):
        swatches = self.browser.find_elements("css selector", selector)
        return [swatch.value_of_css_property("border-top-color") for swatch in swatches]

    def choose(self, name, value):
        Select(self.browser.find_element("name", name)).select_by_value(value)

    def type(self, name, text):
        """In place of what the field has."""
        self.browser.find_element("name", name).send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, text)

    def press(self, selector):
        self.browser.find_element("css selector", selector).send_keys(Keys.ENTER)

    def plot(self, title, section="main", block="center"):
        """The first whose title starts so, in view and drawn."""
        place = next(place for place, own in enumerate(self.texts(f"{section} .chart h3")) if own.startswith(title))
        plot = self.browser.find_elements("css selector", f"{section} .plot")[place]
        self.browser.execute_script("arguments[0].scrollIntoView({block: arguments[1]})", plot, block)
        self.wait_until(lambda: self.texts(".main-svg", plot))
        gap = "return arguments[0].querySelector('.main-svg').clientWidth - arguments[0].clientWidth"
        self.wait_until(lambda: abs(self.browser.execute_script(gap, plot)) <= 1)  # plotly follows a resize late.
        return plot

    def traces(self, plot):
        return self.browser.execute_script("return arguments[0].data", plot)

    def hover(self, plot, right=0, down=0):
        """From the plot's centre."""
        ActionChains(self.browser, duration=0).move_to_element_with_offset(plot, right, down).perform()
        self.wait_until(self.browser.find_element("id", "tooltip").is_displayed)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def swipe_up(self, x, y, distance):
        moves = [("touchMove", [{"x": x, "y": y - gone}]) for gone in range(10, distance + 1, 10)]
        self._touch(x, y, moves)

    def tap(self, node):
        box = self.browser.execute_script("return arguments[0].getBoundingClientRect()", node)
        self._touch(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, [])

    def _touch(self, x, y, moves):
        for kind, points in [("touchStart", [{"x": x, "y": y}]), *moves, ("touchEnd", [])]:
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
