"""A real browser, for the report and the servers' pages."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def browser(width=1280):
    """A page of the Chromium on PATH, which can reach only this machine."""
    flags = [*_FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as chromium,
    ):
        yield chromium.new_page(viewport={"width": width, "height": 900})


_FAULTS = """scheme => {
    const channels = colour => colour.match(/[\\d.]+/g).map(Number);
    const light = colour => channels(colour).slice(0, 3)
        .map(value => value / 255).map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
        .reduce((sum, value, place) => sum + value * [0.2126, 0.7152, 0.0722][place], 0);
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
    };
    const faults = (light(behind(document.body)) < 0.5) === (scheme === "dark") ? [] : ["scheme: " + scheme];
    for (const element of document.body.querySelectorAll("*")) {
        const own = [...element.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim());
        const box = element.getBoundingClientRect(), style = getComputedStyle(element);
        if (!own || !box.width) continue;
        const drawn = element instanceof SVGElement, text = element.textContent.trim().slice(0, 40);
        const spills = !drawn && element.scrollWidth > element.clientWidth + 1;
        if (box.right > innerWidth || spills) faults.push("cut off: " + text);
        const [a, b] = [light(drawn ? style.fill : style.color), light(behind(element))].sort((x, y) => y - x);
        if ((a + 0.05) / (b + 0.05) < 4.5) faults.push("faint: " + text);
        const scale = drawn ? Math.hypot(element.getScreenCTM().a, element.getScreenCTM().b) : 1;
        if (parseFloat(style.fontSize) * scale < 9) faults.push("tiny: " + text);
    }
    return faults;
}"""


def assert_reads_well(page):
    """On small phones and a desktop, in light and dark, and with everything unfolded too."""
    for width, scheme in ((320, "light"), (320, "dark"), (360, "light"), (360, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 740})
        page.emulate_media(color_scheme=scheme)
        for is_open in (True, False):
            page.evaluate("open => document.querySelectorAll('details').forEach(each => each.open = open)", is_open)
            faults = layout_faults(page, scheme)
            assert not faults, (width, scheme, is_open, faults)
        assert page.evaluate("document.documentElement.scrollHeight") <= 12 * 640


def layout_faults(page, scheme):
    """Text that is cut off, under 9 px, or below WCAG's contrast of 4.5; and a page that ignores the colour scheme."""
    return page.evaluate(_FAULTS, scheme)
