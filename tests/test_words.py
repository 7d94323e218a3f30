"""A report's sentences, which live beside what its thread reported."""

import ast
import json
from pathlib import Path

import pytest
import tomllib
from jinja2 import meta

from dsrepro import BadInput, Words
from dsrepro.studies.words import PARTS, TEMPLATES

REPOSITORY = Path(__file__).parents[1]
FILE = """
advice = "Upgrade to {{ good }}."
limits = ["Tried on {{ releases }}.", "{% if is_small %}The model is small.{% endif %}"]

[smaller]
question = "Is it smaller?"
measured = "{{ after }} against {{ before }}"
yes = '''It is {{ after }},
    in {{ lost.module }}.'''
"""


@pytest.fixture
def words(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/12.toml").write_text(FILE)
    monkeypatch.chdir(tmp_path)
    return Words(12, good="0.18.4")


def test_numbers_are_rounded_alike_and_lists_are_joined(words):
    words.fill(after=0.486849, before=1.743)
    assert words("smaller")["measured"] == "0.487 against 1.74"
    assert words("smaller", lost={"module": "wo"})["yes"] == "It is 0.487, in wo."
    assert words("limits", releases=["a", "b", "c"], is_small=False) == ["Tried on a, b and c."]


def test_a_value_stays_text(words):
    assert words("advice", good="{{ 1 + 1 }}") == "Upgrade to {{ 1 + 1 }}."


def test_what_is_missing_is_named(words):
    with pytest.raises(BadInput, match=r"smaller in data/12.toml .* 'after' is undefined"):
        words("smaller")["yes"]
    with pytest.raises(BadInput, match="advice"):
        words("advise")
    with pytest.raises(BadInput, match=r"no data/13\.toml"):
        Words(13)


def calls_of_words(name):
    (path,) = (REPOSITORY / "notebooks").glob(f"{name}*.ipynb")
    cells = json.loads(path.read_text())["cells"]
    tree = ast.parse("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func) in ("Words", "words", "words.fill")]


@pytest.mark.parametrize("path", sorted((REPOSITORY / "data").glob("*.toml")), ids=lambda path: path.stem)
def test_a_sentence_that_only_another_machine_would_reach_has_its_values(path):
    entries = tomllib.loads(path.read_text())
    calls = calls_of_words(path.stem)
    shared = {each.arg for call in calls if ast.unparse(call.func) != "words" for each in call.keywords}
    asked = set()
    for call in (each for each in calls if ast.unparse(each.func) == "words"):
        key = ast.literal_eval(call.args[0])
        asked.add(key)
        entry = entries[key]
        if isinstance(entry, dict):
            assert set(entry) <= set(PARTS)
            entry = list(entry.values())
        needed = meta.find_undeclared_variables(TEMPLATES.parse("".join(entry)))
        assert needed <= shared | {each.arg for each in call.keywords}, key
    assert asked == set(entries)
