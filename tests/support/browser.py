"""Headless Chromium."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver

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
