"""Marks each table with the width below which its rows are stacked, so that none is cut off."""

import re

from bs4 import BeautifulSoup, Tag

# In pixels, for the table's font. style.css has a rule for each of `WIDTHS`.
LETTER, PADDING = 8, 20
WIDTHS = {"wide": 340, "wider": 560, "widest": 860}
LONGEST_WHOLE_WORD = 18
# A column of sentences is hard to read if it is narrower than this many letters.
NARROWEST_PROSE, PROSE_FROM = 14, 60
# Bounded, so that an endless number can still be broken.
NUMBER = re.compile(r"(\d[\d.,]{0,10}\d)")


def fit_tables(page: BeautifulSoup) -> None:
    for table in page.find_all("table"):
        rows = [row.find_all(["td", "th"], recursive=False) for row in table.find_all("tr")]
        count = max(map(len, rows), default=0)
        headings = table.select("thead tr")
        columns = list(zip(*(row for row in rows if len(row) == count), strict=True))
        for cell in (cell for row in rows for cell in row):
            if _longest_word(cell) > LONGEST_WHOLE_WORD:
                cell["class"] = "breaks"
                _keep_numbers_whole(cell, page)
        for column in columns:
            label = " ".join(cell.get_text() for cell in column if cell.parent in headings).strip()
            for cell in column:
                cell["data-label"] = label
        needed = sum(PADDING + LETTER * max(map(_letters, column)) for column in columns)
        table["class"] = " ".join(name for name, width in WIDTHS.items() if needed > width)


def _keep_numbers_whole(cell: Tag, page: BeautifulSoup) -> None:
    """A line number that is broken in two reads as another."""
    for text in list(cell.strings):
        pieces = enumerate(NUMBER.split(text))
        text.replace_with(
            *(
                page.new_tag("span", attrs={"class": "whole"}, string=each) if n % 2 else each
                for n, each in pieces
            )
        )


def _longest_word(cell: Tag) -> int:
    return max(map(len, cell.get_text().split()), default=0)


def _letters(cell: Tag) -> int:
    is_prose = len(cell.get_text()) >= PROSE_FROM
    return max(min(_longest_word(cell), LONGEST_WHOLE_WORD), NARROWEST_PROSE if is_prose else 0)
