"""Headless Chromium, driven by Playwright: real input events, history and printing, on local files only."""

import atexit
import functools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
CTRL = "Control"
SHIFT = "Shift"
LAPTOP_VIEWPORT = {"width": 1366, "height": 660}
TIMEOUT_MS = 120_000
NEXT_PAINT_SCRIPT = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
IS_RENDERED_SCRIPT = """(suffix) => location.href.endsWith(suffix) && document.readyState === "complete"
    && !document.querySelector("#viewer:not([data-drawn])")"""


class Browser:
    """One browser tab. Each input method returns after the next paint. Positions are (x, y) in CSS pixels.

    Attributes:
        page: the Playwright page.
        page_errors: the uncaught errors of all documents loaded so far.
        requested_urls: the URLs that those documents requested, truncated.
    """

    def __init__(self, page):
        self.page = page
        self.page_errors = []
        self.requested_urls = []
        page.on("pageerror", lambda error: self.page_errors.append(error))
        page.on("request", lambda request: self.requested_urls.append(request.url[:200]))

    def send_devtools_command(self, method, **parameters):
        """Send a DevTools protocol command, and return its result."""
        session = self.page.context.new_cdp_session(self.page)
        return session.send(method, parameters)

    def evaluate_script(self, expression):
        """Return the value of a JavaScript expression, awaited if it is a promise."""
        return self.page.evaluate(expression)

    def wait_for_page(self, url_suffix):
        """Wait until the document whose URL ends with `url_suffix` has loaded and its viewer has rendered."""
        try:
            self.page.wait_for_function(IS_RENDERED_SCRIPT, arg=url_suffix)
        finally:
            assert not self.page_errors  # A script error explains a timeout better than the timeout does.
        self._wait_for_paint()

    def open_file(self, path):
        """Load the file at `path` with no state left from an earlier visit."""
        self.page.goto("about:blank")
        self.page.goto(path.as_uri())
        self.wait_for_page(path.name)

    def evaluate_on_element(self, selector, expression, index=0):
        """Evaluate `expression` with `e` bound to the element at `index` among those that match `selector`."""
        return self.evaluate_script(
            f"((e) => {expression})(document.querySelectorAll({json.dumps(selector)})[{index}])"
        )

    def get_texts(self, selector):
        """Return the rendered text of each element that matches `selector`."""
        return self.evaluate_script(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => e.innerText?.trim())"
        )

    def scroll_to_center(self, selector, index=0):
        """Scroll an element into the viewport, and return the position of its center."""
        box = self.evaluate_on_element(
            selector, '(e.scrollIntoView({block: "nearest"}), e.getBoundingClientRect().toJSON())', index
        )
        return round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)

    def move_pointer(self, position):
        """Move the pointer to `position`."""
        self.page.mouse.move(*position)
        self._wait_for_paint()

    def scroll_wheel(self, position, delta_y, modifiers=None):
        """Turn the wheel by `delta_y` pixels with the pointer at `position`."""
        with self._press_modifier(modifiers):
            self.page.mouse.move(*position)
            self.page.mouse.wheel(0, delta_y)
        self._wait_for_paint()

    def drag(self, start, end, button="left", modifiers=None):
        """Press `button` at position `start` and release it at `end`. `modifiers` is `CTRL`, `SHIFT` or None."""
        with self._press_modifier(modifiers):
            self.page.mouse.move(*start)
            self.page.mouse.down(button=button)
            self._wait_for_paint()
            if end != start:
                self.page.mouse.move(*end)
                self._wait_for_paint()
            self.page.mouse.up(button=button)
        self._wait_for_paint()

    def click(self, selector, index=0):
        """Click at the center of an element. The click lands on whatever covers it."""
        center = self.scroll_to_center(selector, index)
        self.drag(center, center)

    def follow_link(self, selector, url_suffix):
        """Follow the first link that matches `selector`, and wait for the URL that ends with `url_suffix`."""
        with self.page.expect_navigation():
            self.evaluate_on_element(selector, "e.click()")
        self.wait_for_page(url_suffix)

    def press_key(self, key):
        """Press and release a key or a combination, such as "b", "PageUp" or "Shift+R"."""
        self.page.keyboard.press(key)
        self._wait_for_paint()

    def set_control(self, name, value):
        """Set the form control called `name` to `value`, and dispatch its input event."""
        dispatch = 'e.dispatchEvent(new Event("input", {bubbles: true}))'
        self.evaluate_on_element(f"[name={name}]", f"(e.value = {json.dumps(value)}, {dispatch})")
        self._wait_for_paint()

    def print_pdf(self):
        """Print the document on A4 paper, and return the PDF's bytes."""
        return self.page.pdf(format="A4", margin=dict.fromkeys(("top", "right", "bottom", "left"), "1cm"))

    def _wait_for_paint(self):
        self.evaluate_script(NEXT_PAINT_SCRIPT)

    @contextmanager
    def _press_modifier(self, key):
        """Keep the modifier `key` down within the context. None stands for no modifier."""
        if key is None:
            yield
            return
        self.page.keyboard.down(key)
        try:
            yield
        finally:
            self.page.keyboard.up(key)


@functools.cache
def _launch_chromium(executable_path):
    """Start the one Chromium of this process, which runs until the process exits."""
    from playwright.sync_api import sync_playwright

    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    return playwright.chromium.launch(
        executable_path=executable_path,
        args=CHROMIUM_FLAGS,
        ignore_default_args=["--hide-scrollbars"],  # The layout must fit with scrollbars, as users have them.
        chromium_sandbox=os.geteuid() != 0,  # Chromium has no sandbox for root.
    )


@contextmanager
def open_browser():
    """Yield a `Browser` in a new offline context with an in-memory profile. Skip the test without Chromium."""
    executable_path = shutil.which("chromium")
    if executable_path is None:
        pytest.skip("chromium is not installed")
    with _launch_chromium(executable_path).new_context(viewport=LAPTOP_VIEWPORT, offline=True) as context:
        context.set_default_timeout(TIMEOUT_MS)
        yield Browser(context.new_page())


def print_pages(browser, directory):
    """Print the open document to page.pdf in `directory`, and return the text of each page and the PDF's bytes."""
    pdf = browser.print_pdf()
    path = directory / "page.pdf"
    path.write_bytes(pdf)
    text = subprocess.run(["pdftotext", "-layout", path, "-"], capture_output=True, text=True, check=True).stdout
    return text.split("\f")[:-1], pdf
