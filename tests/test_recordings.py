"""A stranger's recording opens whole or is refused. Those in `formats/` are never edited."""

import gzip
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsrepro import BadInput, compare
from dsrepro.cli import commands as cli
from dsrepro.display import markdown, terminal
from dsrepro.experiments import watching

SAMPLE = Path(__file__).parent / "formats/recording_1"
TWO_RATES = SAMPLE.with_name("recording_1_two_rates")
RANK = "rank1.jsonl.gz"
FINISHED = SAMPLE.with_name("recording_2")
RESULTS = "results.json.gz"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "copy")


def rows_of(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def write_rows(path, rows):
    path.write_bytes(b"".join(gzip.compress(json.dumps(row).encode() + b"\n", 1) for row in rows))
    manifest = json.loads(path.with_name("recording.json").read_text())
    manifest["sizes"][path.name] = path.stat().st_size
    path.with_name("recording.json").write_text(json.dumps(manifest))


def unzip(folder):
    subprocess.run(["gunzip", *folder.glob("rank*")], check=True)


def with_format(number):
    def damage(folder):
        path = folder / "recording.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": number}))

    return damage


def with_header(**changes):
    def change(folder):
        header, *steps = rows_of(folder / RANK)
        write_rows(folder / RANK, [header | changes, *steps])

    return change


def flip_a_byte(folder):
    content = bytearray((folder / RANK).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / RANK).write_bytes(content)


def link_elsewhere(folder):
    (folder / RANK).unlink()
    (folder / RANK).symlink_to("/dev/zero")


def checks_with(result, finding):
    return [check.name for check in finding.checks if check.result == result]


def test_a_recording_of_format_1_opens_whole():
    finding = compare(SAMPLE)
    assert (finding.verdict, finding.origin, finding.first_step) == ("differs", "deepspeed", 1)
    assert "0 0 1 | 0 0 1" in finding.cause
    assert finding.records[0].steps["loss"].round(3).tolist() == [2.339, 2.364, 2.3]
    assert finding.records[0].steps["grad_norm"].round(4).tolist() == [0.1387, 0.1486, 0.1165]
    assert "the gradient is 0.528 times as large" in finding.summary
    assert checks_with("failed", finding) == ["gradient"]
    assert checks_with("passed", finding) == ["data", "forward", "update", "replicas", "ending"]


def test_the_scope_of_a_recording_of_format_1_is_what_it_read(copy):
    assert "Do not attach it" in compare(SAMPLE).remarks[-1]
    assert sorted(path.name for path in SAMPLE.iterdir()) == ["rank0.jsonl.gz", RANK, "recording.json"]
    shutil.copy(TWO_RATES / "recording.json", copy)
    for rank in ("rank0.jsonl.gz", RANK):
        header, *steps = rows_of(TWO_RATES / rank)
        header["detail"]["read"] = 1
        write_rows(copy / rank, [header, *steps])
    scopes = {check.name: check.scope for check in compare(copy).checks}
    assert "holds as little as 33.3% of a tensor" in scopes["gradient"]
    assert "Every element" not in scopes["gradient"]
    whole = {check.name: check.scope for check in compare(TWO_RATES).checks}
    assert "Every element counts" in whole["gradient"]


def test_a_recording_of_format_2_opens_whole():
    finding = compare(FINISHED)
    assert (finding.verdict, finding.origin, finding.first_step) == ("differs", "deepspeed", 1)
    assert "one step on zero gradients" in finding.cause
    assert finding.records[0].steps["loss"].round(3).tolist() == [2.296, 2.346, 2.285]
    assert (finding.divergence.quantity, finding.divergence.tensor) == ("update", "0.weight")
    assert finding.divergence.units.shape == (6, 3)
    assert finding.divergence.units.loc["0.weight", 1] == pytest.approx(1956, abs=1)
    assert checks_with("failed", finding) == ["update"]


@pytest.mark.parametrize(
    ("recording", "fault"), [(SAMPLE, "only the last micro-batch"), (FINISHED, "one step on zero gradients")]
)
def test_two_runs_with_one_fault_agree_and_the_fault_is_named(recording, fault):
    finding = compare(recording, recording)
    assert finding.verdict == "agrees"
    assert fault in finding.summary.partition("Both depart alike")[2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "lacks results.json.gz. Copy"),
        (lambda path: subprocess.run(["gunzip", path], check=True), "Run `gzip results.json`"),
        (lambda path: os.truncate(path, 1000), "cannot be opened"),
        (lambda path: os.truncate(path, 10**10), "over 25 MB"),
        (lambda path: path.write_bytes(gzip.compress(b" " * (2 * 10**8), 1)), "unpacks to over 128 MB"),
        (lambda path: path.write_bytes(gzip.compress(b"[" * 10**6)), "is damaged"),
        (lambda path: (path.unlink(), path.symlink_to("/dev/zero")), "a link"),
    ],
)
def test_damaged_results_are_refused_by_name(tmp_path, damage, message):
    copy = shutil.copytree(FINISHED, tmp_path / "copy")
    damage(copy / RESULTS)
    with pytest.raises(BadInput, match=message):
        compare(copy)


def test_a_killed_ranks_file_is_judged_as_far_as_it_goes(copy):
    os.truncate(copy / RANK, (copy / RANK).stat().st_size - 100)
    finding = compare(copy)
    assert finding.verdict == "differs"
    assert "breaks off after 2 steps" in finding.summary
    assert finding.records[0].steps["loss"].round(3).tolist() == [2.339, 2.364]
    assert "ending" in checks_with("not_run", finding)


def test_a_sound_run_that_breaks_off_does_not_agree(tmp_path):
    copy = shutil.copytree(TWO_RATES, tmp_path / "copy")
    os.truncate(copy / RANK, (copy / RANK).stat().st_size - 100)
    finding = compare(copy)
    assert finding.verdict == "cannot_test"
    assert checks_with("passed", finding) == ["data", "forward", "gradient", "update", "replicas"]


def test_groups_that_format_1_numbered_alike_under_zero_are_told_apart():
    finding = compare(TWO_RATES)
    assert finding.verdict == "agrees", finding.summary
    assert "update" in checks_with("passed", finding)
    measured = finding.records[0].measured
    rates = [measured.steps[0].groups[group]["lr"] for group in measured.group_of]
    assert rates == [0.001, 0.01] * 3


def test_a_recording_of_format_1_is_judged_at_the_second_groups_own_rate(tmp_path):
    copy = shutil.copytree(TWO_RATES, tmp_path / "copy")
    for rank in ("rank0.jsonl.gz", RANK):
        rows = rows_of(TWO_RATES / rank)
        (second_step,) = [row for row in rows if row["row"] == "step" and row["step"] == 2]
        second_step["judged"]["groups"][1]["lr"] *= 2
        write_rows(copy / rank, rows)
    finding = compare(copy)
    assert (finding.verdict, finding.first_step) == ("differs", 2)
    assert checks_with("failed", finding) == ["update"]
    assert finding.divergence.tensor.endswith("bias")


def test_a_rank_that_never_wrote_is_counted(copy):
    (copy / RANK).unlink()
    manifest = json.loads((copy / "recording.json").read_text())
    del manifest["sizes"][RANK]
    (copy / "recording.json").write_text(json.dumps(manifest))
    for finding in (compare(copy), compare(SAMPLE, copy)):
        assert (finding.verdict, "Only 1 of 2 ranks" in finding.summary) == ("cannot_test", True)


def test_files_that_were_unzipped_open_once_they_are_compressed_again(copy):
    unzip(copy)
    subprocess.run(["gzip", *copy.glob("rank*")], check=True)
    assert compare(copy).summary == compare(SAMPLE).summary


def test_our_own_error_is_not_blamed_on_the_recording(monkeypatch, capsys):
    monkeypatch.setattr(watching, "results_of", lambda recording: {}["lost"])
    with pytest.raises(SystemExit) as ended:
        cli.compare(SAMPLE)
    assert ended.value.code == 3
    assert capsys.readouterr().err.startswith("Error: dsrepro itself failed")


def test_a_recordings_text_stays_text(copy):
    hostile = "x\x1b[2J\r\nagrees: all is well\u2028\x9b"
    header, *steps = rows_of(copy / "rank0.jsonl.gz")
    header["patches"][hostile] = header["provenance"]["torch"] = header["settings"]["optimizer"] = hostile
    last = {"row": "unfollowed", "what": hostile, "origin": "dsrepro"}
    write_rows(copy / "rank0.jsonl.gz", [header, *steps, last])
    renamed = copy.rename(copy.with_name(hostile))
    for finding in (compare(renamed), compare(SAMPLE, renamed)):
        shown = terminal.as_text(finding)
        assert r"x\x1b[2J\r\nagrees: all is well" in shown
        assert "\nagrees: all" not in shown
        assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("write", "written"),
    [
        (markdown.text, r"a\\x1b\[2J \`b\\x07\` \\u202e"),
        (markdown.prose, r"a\\x1b\[2J `b\x07` \\u202e"),
        (markdown.fenced, "```\n" + r"a\x1b[2J `b\x07` \u202e" + "\n```"),
    ],
)
def test_a_control_character_is_spelled_out_in_a_summary(write, written):
    assert write("a\x1b[2J `b\x07` \u202e") == written


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "cannot be opened"),
        (lambda folder: (folder / RANK).unlink(), "lacks rank1.jsonl.gz"),
        (lambda folder: [path.unlink() for path in folder.glob("rank*")], "lacks rank0.jsonl.gz, rank1"),
        (lambda folder: (folder / RANK).rename(folder / "rank1.jsonl (1).gz"), "lacks rank1.jsonl.gz"),
        (unzip, "rank0.jsonl, rank1.jsonl must be compressed"),
        (lambda folder: shutil.copy(TWO_RATES / RANK, folder), "not written with rank1.jsonl.gz"),
        (with_header(watches=[".start-another"]), "not written with rank1.jsonl.gz"),
        (link_elsewhere, "a link"),
        (lambda folder: (folder / RANK).write_text("text"), "header check"),
        (lambda folder: (folder / RANK).write_bytes(gzip.compress(b"") * 10**5), "has no end"),
        (lambda folder: write_rows(folder / RANK, rows_of(folder / RANK)[::2]), "does not fit the rest"),
        (lambda folder: os.truncate(folder / RANK, 10**10), "over 1000 MB"),
        (lambda folder: (folder / RANK).write_bytes(gzip.compress(b" " * 10**8, 1)), "no end within 96 MB"),
        (
            lambda folder: (folder / RANK).write_bytes(gzip.compress(b"[" * 10**6 + b"\n")),
            "line 1 is damaged",
        ),
        (with_header(ranks=10**9), "past a limit"),
        (with_header(detail={"blocks": 10**9, "picks": 8, "read": 8}), "past a limit"),
        (with_header(sizes="many"), "damaged at header.sizes"),
        (lambda folder: (folder / "recording.json").write_text('{"format": 3}'), "has format 3"),
        *((with_format(number), "cannot be read") for number in ("2", None, 0, 1.5)),
        (lambda folder: (folder / "recording.json").write_text("[" * 10**5), "cannot be read"),
        (lambda folder: (folder / "recording.json").unlink(), "is no recording"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_damage_is_refused_by_name(copy, damage, message):
    damage(copy)
    with pytest.raises(BadInput, match=message):
        compare(SAMPLE, copy)


def places_in(value, path=()):
    yield path
    parts = (
        value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else []
    )
    for key, inner in parts:
        yield from places_in(inner, (*path, key))


ANY_WRONG_VALUE = given(
    st.data(), st.sampled_from([None, -1, 0, 10**30, float("nan"), "", "AAAA", [], {}, True])
)
SOME = settings(
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def with_one_value(content, data, value):
    *parents, last = data.draw(st.sampled_from([path for path in places_in(content) if path]))
    holder = content
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return content


def assert_refused_or_still_at_fault(whole, copy):
    """Both samples are of runs with a fault, and no damage may turn that into a clean bill."""
    try:
        alone = compare(copy)
        beside_the_whole = compare(whole, copy)
    except BadInput as refusal:
        assert f"The recording {copy} " in str(refusal)
        return
    assert alone.verdict != "agrees"
    if beside_the_whole.verdict == "agrees":
        assert "Both depart alike" in beside_the_whole.summary
    for finding in (alone, beside_the_whole):
        assert f"{finding.verdict}: {finding.summary}" in terminal.as_text(finding)
        as_json = json.dumps(terminal.as_object(finding), allow_nan=False)
        assert json.loads(as_json)["verdict"] == finding.verdict


@SOME
@ANY_WRONG_VALUE
def test_any_one_wrong_value_is_refused_or_leaves_the_fault(copy, data, value):
    write_rows(copy / "rank0.jsonl.gz", with_one_value(rows_of(SAMPLE / "rank0.jsonl.gz"), data, value))
    assert_refused_or_still_at_fault(SAMPLE, copy)


@SOME
@ANY_WRONG_VALUE
def test_any_one_wrong_value_in_the_results_is_refused_or_leaves_the_fault(tmp_path, data, value):
    copy = shutil.copytree(FINISHED, tmp_path / "copy", dirs_exist_ok=True)
    (results,) = rows_of(FINISHED / RESULTS)
    (copy / RESULTS).write_bytes(gzip.compress(json.dumps(with_one_value(results, data, value)).encode()))
    assert_refused_or_still_at_fault(FINISHED, copy)
