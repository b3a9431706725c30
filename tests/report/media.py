"""What each medium makes of a report."""

import io
import re

from rich.console import Console

from seqtool.report.console.render import print_views
from seqtool.report.pages.render import render_page
from tests.report.pages.browser import Page


def printed(views, width=80):
    """The views as a terminal of this width shows them, without colours."""
    console = Console(file=io.StringIO(), width=width, force_terminal=True, color_system=None)
    print_views(views, console)
    return console.file.getvalue()


def page_of(report):
    return Page(render_page(report))


def tiles(page):
    """Each tile's value by its label, in the page's order."""
    return dict(re.findall(r'<span class="muted">([^<]*)</span><b>([^<]*)</b>', page.source))


def chart_titles(page):
    return re.findall(r"<h3>([^<]*)</h3>\s*<figure", page.source)
