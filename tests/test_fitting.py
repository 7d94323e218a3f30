"""Tables that are too narrow for their words."""

from pathlib import Path

from bs4 import BeautifulSoup

from chromium_page import new_page
from dsrepro.publish import pages

STYLE = Path(pages.__file__).with_name("templates") / "style.css"
PLACE = "runtime/engine.py:3630 (<b>allreduce_bucket</b>)"
LINE_OF_EACH_LETTER = """cell => {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), range = new Range(), tops = [];
    while (texts.nextNode())
        for (let at = 0; at < texts.currentNode.length; at++) {
            range.setStart(texts.currentNode, at);
            range.setEnd(texts.currentNode, at + 1);
            tops.push(range.getBoundingClientRect().bottom);
        }
    return tops;
}"""


def test_a_long_word_breaks_but_never_inside_a_number(chromium):
    table = BeautifulSoup("<table><tr><td></td></tr></table>", "html.parser")
    table.td.string = PLACE
    pages.fit_tables(table)
    number = slice(PLACE.index("3630"), PLACE.index(" "))
    with new_page(chromium) as page:
        page.set_content(f"<style>{STYLE.read_text()}</style>{table}")
        assert page.text_content("td") == PLACE
        for width in range(80, 180, 5):
            page.locator("table").evaluate(f"table => table.style.width = '{width}px'")
            lines = page.locator("td").evaluate(LINE_OF_EACH_LETTER)
            assert lines[0] < lines[number][-1]
            assert len(set(lines[number])) == 1, width
