"""Open a page in Chromium, and measure how it was laid out."""

import html
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

MARKUP = '</script><script>document.title="ran"</script><img src=x> {{ 7*7 }} &amp; [/red]'

# Pages forbid scripts, so this runs in a host that frames the page at a phone's and a desk's width.
_MEASURE = """
function faults(page, width) {
  const found = [], box = (element) => element.getBoundingClientRect();
  const fault = (what) => found.push(`at ${width}px: ${what}`);
  if (page.documentElement.scrollWidth > width) fault("the page scrolls sideways");
  for (const plot of page.querySelectorAll(".plot")) {
    const edge = box(plot), texts = [...plot.querySelectorAll("text")].filter((t) => box(t).width);
    if (edge.width > 700) fault("a plot is blown up");
    for (const shape of [...texts, ...plot.querySelectorAll("circle, polygon, polyline, span")]) {
      const { left, right, top, bottom } = box(shape);
      if (left < edge.left - 1 || right > edge.right + 1 || top < edge.top || bottom > edge.bottom)
        fault(`${shape.tagName} ${shape.textContent} leaves its plot`);
    }
    texts.forEach((text, at) => {
      const a = box(text);
      if (a.height < 11 || a.height > 18) fault(`${text.textContent} is ${a.height}px high`);
      for (const b of texts.slice(0, at).map(box))
        if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
          fault(`${text.textContent} overlaps another label`);
    });
  }
  return found;
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  const all = frames.flatMap((frame) => faults(frame.contentDocument, frame.clientWidth));
  const dom = frames[0].contentDocument.documentElement.outerHTML;
  document.body.textContent = JSON.stringify({ faults: all, dom });
};
"""


class Page(HTMLParser):
    def __init__(self, source, faults=None):
        super().__init__()
        self.tags, self.text, self.source, self.faults = [], "", source, faults
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def in_chromium(path):
    """The page as the browser parsed it, with the `faults` of its layout."""
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    source, host = html.escape(path.read_text()), path.with_name("host.html")
    frames = "".join(f'<iframe width="{w}" srcdoc="{source}"></iframe>' for w in (360, 1200))
    host.write_text(f'<head><meta charset="utf-8"><script>{_MEASURE}</script></head>{frames}')
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --hide-scrollbars --dump-dom"
    )
    command = [chromium, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={path.parent / 'profile'}", host.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    dumped = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    found = json.loads(Page(dumped.partition("<body>")[2]).text)
    return Page(found["dom"], found["faults"])
