"""What the tests of the report run, and how they read and use a page in a browser."""

import json
import re

from support import wait_for

# It closes a script, opens tags that Plotly would take, and is a formula, a template and a shell word.
HOSTILE = "</script><img src=x onerror=alert(1)><a href='//x.invalid'>$a$ %{y}</a>&amp;"
TARGETS = """
    import math, time, hostler

    def fit(lr: float = 0.1, width: int = 8, label: str = "", crashes: int = 0, pause: float = 0):
        context = hostler.context()
        print("said", label)
        for step in range(hostler.restore() or 0, 20):
            hostler.log(step=step, loss=lr / (step + 1) + context.rank, **({label: step} if label else {}))
            hostler.checkpoint(step + 1, step=step)
            time.sleep(pause)
            if step == 10 + context.restarts and context.rank == 1 and context.restarts < crashes:
                raise KeyError(label)
        time.sleep(100 * (context.restarts < crashes))
        return lr

    def trial(lr: float, depth: int, label: str):
        print("trying depth", depth)
        if depth == 4:
            raise ValueError(label)
        for step in range(8):
            hostler.log(step=step, loss=abs(math.log10(lr) + 2) + 1 / (step + 1))
        return abs(math.log10(lr) + 2) + depth / 1000

    def both(x: int):
        hostler.log(a=x, b=abs(x - 3))

    def spiky():
        for step in range(12_000):
            hostler.log(step=step, loss={3: math.inf, 7777: 50}.get(step, 1 / (step + 1)))
    """
NO_NETWORK = (
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"),
)
FIREFOX_WITHOUT_NETWORK = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.proxy.type": 1,
    "network.proxy.socks": "127.0.0.1",
    "network.proxy.socks_port": 9,
    "network.proxy.socks5_remote_dns": True,
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
}
NARROW = {"width": 390, "height": 4000}


def data_in(path):
    page = path.read_text("utf-8")
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page)[1])


def reported(project, *arguments):
    return data_in(project / project.hostler("report", *arguments).stdout.strip())


def wait_until_drawn(page):
    """Wait for the charts that are in the window."""
    waiting = """nodes => nodes.map((node) => node.getBoundingClientRect())
        .some(({ width, top, bottom }) => width > 0 && top < innerHeight && bottom > 0)"""
    wait_for(lambda: not page.locator(".chart:not([data-drawn])").evaluate_all(waiting))


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def chart(page, title):
    return card(page, title).locator(".chart[data-drawn]")


def traces(page, title):
    return chart(page, title).evaluate("node => node.data")


def ranges(page, title):
    """Return the ends of the x and the y axis, in the data's units."""
    layout = chart(page, title).evaluate("node => node.layout")
    axes = (layout["xaxis"], layout["yaxis"])
    return [10**end if axis["type"] == "log" else end for axis in axes for end in axis["range"]]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def zoom(page, title):
    """Drag over the middle of a chart, and return its new ranges."""
    before, box = ranges(page, title), chart(page, title).locator(".nsewdrag").first.bounding_box()
    drag(page, *((box["x"] + share * box["width"], box["y"] + share * box["height"]) for share in (0.3, 0.7)))
    wait_for(lambda: ranges(page, title) != before)
    return ranges(page, title)


def columns(within):
    """Return the cells of the table's present page, by heading."""
    rows = within.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")
    return {name: cells for name, *cells in zip(*rows, strict=True)}


def cut_off(page):
    """Return the text of labels that stick out of their charts, and of anything that is wider than its place."""
    return page.evaluate("""() => {
        const sticksOut = (label) => {
            const [own, chart] = [label, label.closest(".chart")].map((node) => node.getBoundingClientRect());
            return own.width > 0 && (own.left < chart.left - 1 || own.right > chart.right + 1);
        };
        const overflows = (node) => node.scrollWidth > node.clientWidth;
        return [
            ...[...document.querySelectorAll(".chart text")].filter(sticksOut),
            ...[...document.querySelectorAll("html, .tile > *, h3")].filter(overflows),
        ].map((node) => node.textContent.slice(0, 40));
    }""")
