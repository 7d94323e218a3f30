"""Where one pasted run ends and the next begins. The cases are model-labelled."""

# ruff: noqa: RUF001  (Full-width marks are what is tested.)

import json

import pytest

from dsrepro.intake.paste import read_text

PREFIXES = [
    "{}: ",
    "  {}: ",
    "[rank{}]:",
    "[default{}]:",
    "[1,{}]<stdout>:",
    "worker-{}: ",
    "10.0.0.{}: ",
    "(RayTrainWorker pid=7{}) ",
    "[node{}] ",
    "trainer_{}  | ",
    "> {}: ",
    "worker-1: [default{}]:",
    "2024-01-01T00:00:00.1Z {}: ",
    "{}:  10%|█| 1/10\r",
]
STEPS = {
    "loss": "{{'loss': {value}, 'epoch': 0.{step}}}",
    "running_avg": "epoch=0/micro_step={step}/global_step={step}, RunningAvgSamplesPerSec={value}, "
    "CurrSamplesPerSec=1.0",
    "iter_time_s": "steps: {step} loss: 1.0 iter time (s): {value} samples/sec: 4.000",
    "fwd_ms": "time (ms) | fwd: {value}.00 | bwd: 2.00 | step: 3.00",
}


def line(column, step, value=None):
    return STEPS[column].format(step=step, value=value or step)


def runs_in(lines, column):
    return [item.values[column] for item in read_text("\n".join(lines)).items if column in item.values]


@pytest.mark.parametrize(
    "caption",
    [
        "After:",
        "After: ",
        "**After:**",
        "**After**",
        "> After:",
        "### ZeRO-3",
        "# with offload",
        "=== new ===",
        "0.18.2:",
        "ZeRO-3:",
        "FSDP run:",
        "2) with offload:",
        "After the upgrade",
        "<details><summary>Slow</summary>",
        "升级之后：",
        "使用 ZeRO-3 的日志：",
        "修改后",
        "【开启 offload】",
    ],
)
@pytest.mark.parametrize("column", STEPS)
def test_a_caption_parts_two_runs(caption, column):
    assert runs_in([line(column, 1, 5), caption, line(column, 1, 7)], column) == [[5], [7]]


@pytest.mark.parametrize("names", [("Before", "After"), ("zero2", "zero3"), ("之前", "之后")])
@pytest.mark.parametrize("column", STEPS)
def test_a_caption_may_stand_on_the_logs_own_line(names, column):
    lines = [f"{names[0]}: {line(column, 1, 5)}", f"{names[1]}: {line(column, 1, 7)}"]
    assert runs_in(lines, column) == [[5], [7]]


@pytest.mark.parametrize(
    "between",
    [
        "",
        "……",
        "0: ",
        "worker-1:",
        "***** Running Evaluation *****",
        "[2024-01-10 09:00:01,000] [INFO] DeepSpeedEngine configuration:",
        "    with torch.no_grad():",
        "Saving model checkpoint to out",
    ],
)
def test_what_a_program_prints_parts_no_runs(between):
    assert runs_in([line("fwd_ms", 1), between, line("fwd_ms", 2)], "fwd_ms") == [[1, 2]]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("order", ["00110011", "01010101", "00001111", "10011001"])
def test_ranks_that_interleave_are_one_run(prefix, order):
    for column in STEPS:
        lines = [
            prefix.format(rank) + line(column, order[: index + 1].count(rank))
            for index, rank in enumerate(order)
        ]
        assert runs_in(lines, column) == [[1, 2, 3, 4]], column


def test_two_runs_on_two_nodes_are_two_runs_each_with_its_evaluation():
    def run(first_loss):
        entries = [line("loss", 1, first_loss), "{'eval_loss': 9.0, 'epoch': 0.1}", line("loss", 2)]
        entries.append("{'train_runtime': 3.0, 'epoch': 0.2}")
        return [
            f"{node}: {entry}" for part in (entries[:2], entries[2:]) for node in (0, 1) for entry in part
        ]

    items = read_text("\n".join(run(5) + run(7))).items
    assert [(item.values["loss"], item.values["eval_loss"]) for item in items] == [
        ([5, 2], [9]),
        ([7, 2], [9]),
    ]
    assert "Lines that repeat a step from another rank are left out (2)." in items[0].notes


@pytest.mark.parametrize(
    ("caption", "runs"), [("After:", [[1], [2]]), ("升级后：", [[1], [2]]), ("After 100 steps:", [[1, 2]])]
)
def test_a_later_epoch_goes_on_with_a_run_unless_the_caption_names_another(caption, runs):
    assert runs_in([line("loss", 1), caption, line("loss", 2)], "loss") == runs


@pytest.mark.parametrize("labels", [("INFO", "WARNING"), ("step1", "step2")])
def test_other_labels_are_neither_ranks_nor_runs(labels):
    assert runs_in([f"{labels[0]}: {line('loss', 1, 5)}", f"{labels[1]}: {line('loss', 1, 7)}"], "loss") == [
        [5, 7]
    ]


def test_a_run_on_another_node_after_a_caption_is_another_run():
    lines = [f"node1: {line('loss', 1, 5)}", "And here:", f"node2: {line('loss', 1, 7)}"]
    assert runs_in(lines, "loss") == [[5], [7]]


@pytest.mark.parametrize("between", ["[...]", "……", "此处省略", '{"loss": 3.0, "st'])
def test_trainers_history_goes_on_after_other_text(between):
    first, last = (json.dumps({"loss": step, "step": step}, indent=2) for step in (1, 9))
    (item,) = read_text(f'"log_history": [\n{first},\n{between}\n{last}\n]').items
    assert (item.values["loss"], item.values["incomplete_lines"]) == ([1, 9], 1)
