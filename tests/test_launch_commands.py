"""Reading launch commands and the YAML of front ends."""

import time
from pathlib import Path

import pytest

from dsrepro import BadInput, read
from dsrepro.experiments.triage.setup import read_thread
from dsrepro.intake.launch_commands import SHELL_STOPS
from dsrepro.intake.paste import read_text

PASTES = Path(__file__).parent / "pastes"
SAMPLES = (
    *("command_deepspeed.md", "command_accelerate.txt", "command_swift.sh"),
    *("llama_factory.md", "axolotl.yaml", "swift.yaml", "trl.md"),
)
PRIVATE = ("ann", "acme", "private", "secret", "node7", "hf_A1", "mine.yaml")
TRAIN = "train.py --per_device_train_batch_size 2"
YAML = "model_name_or_path: m\nfinetuning_type: lora\nper_device_train_batch_size: 2\n"


def only(text):
    (item,) = read_text(text).items
    return item


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("deepspeed --num_gpus 4", 4),
        ("deepspeed --num_gpus=4 --num_nodes=2 --hostfile hosts", 8),
        ("deepspeed --num_gpus=4 --hostfile hosts", None),
        ("deepspeed --include=a:0,1@b:2,3,4", 5),
        ("deepspeed --include a@b", None),
        ("CUDA_VISIBLE_DEVICES=2,3 deepspeed --master_port 1234", 2),
        ("export CUDA_VISIBLE_DEVICES='0,1,2'\ndeepspeed", 3),
        ("deepspeed", None),
        ("torchrun --standalone --nproc-per-node 4", 4),
        ("torchrun", 1),
        ("torchrun --nnodes=1:4 --nproc_per_node=8", None),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node gpu", 2),
        ("/opt/env/bin/python3 -u -m torch.distributed.launch --nproc_per_node=3 --use_env", 3),
        ("srun -N 2 --gres=gpu:8 python -m torch.distributed.run --nnodes 2 --nproc_per_node 8", 16),
        ("srun --jobid 7 bash -c 'torchrun --nnodes 2 --nproc_per_node 8 \\\n{}'", 16),
        ('PROMPT="Answer like this:\n#### 42"\ndeepspeed --num_gpus 2', 2),
        ("srun --ntasks=6 python", 6),
        ("accelerate launch --num_machines 2 --num_processes 16 --config_file a.yaml", 16),
        ("$ torchrun --nproc_per_node 2", 2),
        ("!deepspeed --num_gpus 2", 2),
        ("[root@box run]# deepspeed --num_gpus 2", 2),
        ("root@box:/run# A=1 deepspeed --num_gpus 2", 2),
        ("cd /x && nohup uv run torchrun --nproc_per_node 2", 2),
        ("I ran `torchrun --nproc_per_node 2 {}` and it's slow --bf16", 2),
        ('OPTIONS="\n  --nproc_per_node 4 \\\n  --master_addr $HOST\n"\ntorchrun $OPTIONS', 4),
        ('N=2\nOPTIONS=(\n  --nproc_per_node "$N"\n  --nnodes 3\n)\ntorchrun "${{OPTIONS[@]}}"', 6),
    ],
)
def test_each_launcher_gives_its_ranks(launcher, ranks):
    item = only(launcher.format(TRAIN) if "{}" in launcher else f"{launcher.format()} {TRAIN}")
    assert (item.values.get("world_size"), item.values["per_device_train_batch_size"]) == (ranks, 2)
    assert not item.problem
    assert "bf16" not in item.values


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ("--bf16 --fp16 False --tf32=True", {"bf16": True, "fp16": False, "tf32": True}),
        ("--learning-rate=5e-5 --max_steps -1", {"learning_rate": 5e-5, "max_steps": -1}),
        ("--learning_rate 1 --learning_rate 2", {"learning_rate": 2}),
        ("--no_gradient_checkpointing", {"gradient_checkpointing": False}),
        ("\u2014bf16 \u2013-optim \u201cadamw_torch\u201d", {"bf16": True, "optim": "adamw_torch"}),
        ("--optim my_company_optimizer", {"optim": "other"}),
        ("--bf16 > out.log 2>&1 &", {"bf16": True}),
        ("--bf16 # --fp16", {"bf16": True, "fp16": None}),
        ("--bf16; echo --fp16", {"bf16": True, "fp16": None}),
        ("""--lr_scheduler_kwargs '{"min_lr": 1e-6}'""", {"lr_scheduler_kwargs": {"min_lr": 1e-6}}),
        ("--output_dir $(date +%F) --bf16", {"bf16": True}),
        ("--output_dir out/$(date +%F)/$NAME --bf16", {"bf16": True}),
        ("\n--bf16\n\n--weight_decay 0.", {"bf16": True, "weight_decay": 0}),
        ("\\\n\n  --bf16 \\\n\nThen I tried --fp16", {"bf16": True, "fp16": None}),
    ],
)
def test_flags_are_read_as_argparse_reads_them(flags, values):
    item = only(f"deepspeed {TRAIN} {flags}")
    assert ({key: item.values.get(key) for key in values}, item.problem) == (values, None)
    assert SHELL_STOPS not in item.notes


@pytest.mark.parametrize(
    ("before", "value", "named"),
    [
        ("", "$LR", "$LR"),
        ("", "${LR:-1e-4}", "$LR"),
        ("LR=1", "'$LR'", "$LR"),
        ("# LR=1", "$LR", "$LR"),
        ("LR=$1", "$LR", "$1"),
        ("LR=$((2 * 3))", "$LR", "$LR"),
        ("LR=`cat lr`", "$LR", "$LR"),
        ("LR=1 ./other.sh", "$LR", "$LR"),
        ("```\nLR=1\n```", "$LR", "$LR"),
        ("LR=1\nif [ -n $X ]; then\n  LR=2\nfi", "$LR", "$LR"),
        ("LR=1\n[ -n $X ] && LR=2", "$LR", "$LR"),
        ("LR=1\nfor LR in 2 3; do", "$LR", "$LR"),
        ("", "<your rate>", "not a plain value"),
        ("", "nan", "not a plain value"),
        ("", "1 $MORE", "$MORE"),
        ("", "1 ...", "left out"),
    ],
)
def test_a_placeholder_is_named_and_never_guessed(before, value, named):
    item = only(f"{before}\ndeepspeed {TRAIN} --learning_rate {value}")
    assert named in item.problem[1]
    assert item.values.get("learning_rate") == (1 if value.startswith("1 ") else None)


@pytest.mark.parametrize("middle", ["# --fp16 \\", "--seed 1", "--seed 1 \\ # why"])
def test_a_command_that_a_shell_would_cut_short_says_so(middle):
    item = only(f"deepspeed {TRAIN} \\\n  {middle}\n  --bf16")
    assert (item.values["bf16"], "fp16" in item.values, SHELL_STOPS in item.notes) == (True, False, True)


@pytest.mark.parametrize(
    "text",
    [
        f"# deepspeed --num_gpus 2 {TRAIN}",
        f"#deepspeed --num_gpus 2 \\\n#  {TRAIN}",
        f"<!--\ndeepspeed --num_gpus 2 {TRAIN}\n-->",
        "pip install deepspeed --upgrade",
        "deepspeed is slow with train.py --bf16",
        "python setup.py install --user",
        "You could use llamafactory-cli train or swift sft --help for this.",
        "model_name_or_path: str = None\nper_device_train_batch_size: int = 8\nbf16: bool = True",
        "micro_batch_size: 4\nglobal_batch_size: 8\nbf16: true",
    ],
)
def test_what_launches_nothing_is_no_item(text):
    assert only(text).kind == "unknown"


@pytest.mark.parametrize("flags", ["--zero_stage 2 --deepspeed", "--deepspeed", "--num_warmup_steps 0"])
def test_a_loop_of_its_own_is_not_taken_for_trainer(flags):
    assert only(f"deepspeed --num_gpus 2 {TRAIN} {flags}").values == {
        "launcher": "deepspeed",
        "world_size": 2,
    }


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ("learning_rate: 1\nlearning_rate: 2", "duplicate_key"),
        ("learning_rate: ${lr}", "unresolved_expression"),
        ("x: &a 1\nlearning_rate: *a", "unresolved_expression"),
        ("learning_rate: !!python/name:os.name", "unresolved_expression"),
        ("lr_scheduler_kwargs: {a: &a [1, 1], min_lr: [*a, *a]}", "unresolved_expression"),
        ("...\nbf16: true", "incomplete"),
    ],
)
def test_a_doubtful_yaml_has_a_problem(more, code):
    item = only(YAML + more)
    assert (item.problem[0], "learning_rate" in item.values) == (code, False)


def test_yaml_files_are_kept_apart_from_each_other_and_from_accelerates():
    accelerates = "compute_environment: LOCAL_MACHINE\ndeepspeed_config:\n  zero_stage: 2\nnum_processes: 2\n"
    items = read_text(f"{YAML}bf16: true\n\n{YAML}trl:\n  bf16: true\n\n{accelerates}").items
    assert [(item.kind, item.values.get("bf16"), item.problem) for item in items] == [
        ("training_yaml", True, None),
        ("training_yaml", None, None),
        ("accelerate_yaml", None, None),
    ]


def test_accelerates_yaml_ends_where_trainers_starts():
    first = (
        "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n  gradient_accumulation_steps: 1\n"
    )
    items = read_text(f"{first}\n{YAML}gradient_accumulation_steps: 4").items
    assert [item.values["gradient_accumulation_steps"] for item in items] == [1, 4]


def test_a_last_backslash_does_not_join_two_commands():
    command = "NPROC_PER_NODE={} \\\nswift sft \\\n  --deepspeed zero2 \\\n"
    items = read_text(f"{command.format(2)}\n# or\n{command.format(4)}").items
    assert [(item.values["world_size"], SHELL_STOPS in item.notes) for item in items] == [
        (2, False),
        (4, False),
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_quoting_makes_no_difference_and_nothing_private_is_kept(name):
    paste = read(PASTES / name)
    quoted = "".join(f"> {line}\r\n" for line in (PASTES / name).read_text().splitlines())
    assert [item.values for item in read_text(quoted).items] == [item.values for item in paste.items]
    assert not paste.problems
    assert [word for word in PRIVATE if word in f"{paste.to_dict()}{paste._repr_html_()}"] == []


def test_variables_that_multiply_and_endless_commands_stay_cheap():
    started = time.process_time()
    doubling = "A=xxxxxxxx\n" + 'A="$A$A$A$A"\n' * 30
    endless = f"deepspeed {TRAIN} \\\n" + "--x 1 \\\n" * 20_000
    items = read_text(doubling + endless + "python " * 20_000 + "--\n" + 'B="' + "$(" * 20_000).items
    assert items[0].problem[0] == "incomplete"
    assert time.process_time() - started < 8


def test_a_thread_is_a_path_or_the_text_itself():
    path = PASTES / "llama_factory.md"
    assert [item.values for item in read_thread(path.read_text()).items] == [
        item.values for item in read_thread(str(path)).items
    ]
    assert read_thread('{"train_batch_size":8}').items[0].values == {"train_batch_size": 8}
    assert read_thread(f"deepspeed {TRAIN} --deepspeed ds.json").items[0].kind == "launch_command"
    assert read_thread("x" * 5000).items[0].kind == "unknown"
    for missing in ("thread.md", "my notes/the thread.txt", "~/no/such"):
        with pytest.raises(BadInput, match="No such file"):
            read_thread(missing)
    with pytest.raises(BadInput, match="not fetched"):
        read_thread("https://example.invalid/issues/1")
    with pytest.raises(BadInput, match="was given text"):
        read(path.read_text())


def test_the_table_shows_values_and_no_names():
    config = '{"train_batch_size": 8, "wandb": {"project": "secret"}, "x": "node7.lan", "<b>": 1}\n'
    losses = "".join(f"{{'loss': {step}.5, 'epoch': {step}}}\n" for step in range(50))
    shown = read_text(config + losses)._repr_html_()
    assert "<td>train_batch_size</td>\n      <td>8</td>" in shown
    assert "0.5, 1.5, 2.5, 3.5, ..., 48.5, 49.5" in shown
    assert [word for word in ("secret", "node7", "&lt;b") if word in shown] == []
