"""A paste is read as what it means, or gets a problem that names the cause. The cases are model-labelled."""

import sys
from pathlib import Path

import pytest

from dsrepro import BadInput, read
from dsrepro.experiments.triage import advice, choice
from dsrepro.experiments.triage.setup import config_to_check, prepare

PASTES = Path(__file__).parent / "pastes"
CONFIG = {"train_batch_size": 16, "zero_optimization": {"stage": 2}}
TEXT = '{"train_batch_size": 16, "zero_optimization": {"stage": 2}}'
OTHER = TEXT.replace("16", "4")
YAML = (PASTES / "clip_1e-1.yaml").read_text()


@pytest.fixture
def pasted(tmp_path):
    def read_text(text, name="paste.md"):
        (tmp_path / name).write_text(text)
        return read(tmp_path / name)

    return read_text


def configs_in(paste):
    return [item.values for item in paste.of_kind("ds_config")]


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("extra_brace.json", "stray_bracket", "closed on line 6, but its keys go on at line 7"),
        ("annotated_then_edited.py", "unresolved_expression", "Line 2 changes the config at line 1"),
        ("fsdp.yaml", "not_deepspeed", "is an FSDP set-up"),
    ],
)
def test_read_check_and_triage_all_name_the_cause(name, code, words):
    paste = read(PASTES / name)
    (item,) = paste.items
    assert item.problem[0] == code
    assert words in item.problem[1]
    with pytest.raises(BadInput, match=words):
        config_to_check(PASTES / name)
    setup = prepare(paste, device="cpu")
    assert words in setup.obstacle
    assert words in advice.questions(paste, setup)[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{TEXT}}}", "the } on line 1 closes nothing"),
        ('{"train_batch_size": 8}, "fp16": {"enabled": true}}', "its keys go on at line 1"),
        ('{"train_batch_size": 8\n}\n// why\n"gradient_clipping": 1', "its keys go on at line 4"),
        ("{\ntrain_batch_size: 8\n}\n\nprescale_gradients: true\n}", "the } on line 6 closes nothing"),
        ('{\n"train_batch_size": 8,\n"fp16": {"enabled": true]\n}', "] on line 3 does not match the {"),
        ('{\n"train_batch_size": 8,\n{"gradient_clipping": 1\n}', "1 bracket still open on line 4"),
        ('c = {"seed": 1,\n{"train_batch_size": 8}', "lacks a bracket"),
        ('{\n"fp16": {"enabled": true,\n"train_batch_size": 8\n}', "lacks a bracket"),
        ('"train_batch_size": 8,\n"gradient_clipping": 1\n}', "no brace opens a config"),
        ('{"train_batch_size": 8,\n/"gradient_clipping": 1\n}', "line 2 is not JSON"),
        ('c = {\n"train_batch_size": 64 // 4,\n}', "train_batch_size on line 2 is an expression"),
        ('c = {"train_batch_size": n // 4}\nrun(c)', "train_batch_size on line 1 is an expression"),
        ('c = {KEY: 4, "train_batch_size": 8}', "a key on line 1 is an expression"),
        ('{"train_batch_size": 8, "zero_optimization": {"stage": "$Z"}}', "stage on line 1 is an expression"),
        ('{"train_batch_size": 8, "betas": [0.9, ${B}], "a": $A}', "betas on line 1 and a on line 1 are"),
        ('{\n"train_batch_size": {{ .Values.size }}\n}', "line 2 has a template's {{"),
        (f"# {TEXT}", "line 1 are in a comment"),
        (YAML + "mixed_precision: fp16\n", "mixed_precision appears twice (line 8 and 10)"),
        ("mixed_precision: fp16\n" + YAML, "mixed_precision appears twice (line 1 and 9)"),
        (YAML.replace("1e-1", "${CLIP}"), "gradient_clipping on line 5 is not a plain value"),
        (YAML.replace("#mixed", "/mixed"), "line 7 is not a setting or a comment"),
        (YAML.replace("zero_stage: 2", "# zero_stage: 2"), "has no zero_stage"),
        (YAML.replace("  # zero_stage: 3", "  as before:"), "line 3 is not a"),
        (YAML.replace("DEEPSPEED", "DEEPSPEED."), "distributed_type on line 6 is not a plain value"),
        ("distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2", "is an FSDP set-up"),
        (YAML.replace("DEEPSPEED", "MULTI_GPU"), "is a MULTI_GPU set-up"),
    ],
    ids=lambda value: value[-30:],
)
def test_damage_is_named_with_its_line(pasted, text, words):
    (item,) = pasted(text).items
    assert words in item.problem[1]


EDITS = [
    'cfg["zero_optimization"]["stage"] = 3',
    "cfg['train_batch_size']*=2",
    'cfg["train_batch_size"] //= ranks',
    'cfg[keys[0]][names["a"]] = 1',
    'cfg["seed"]: int = 1',
    'cfg["a"], other = 1, 2',
    'cfg[\n    "zero_optimization"\n][\n    "stage"\n] = 3',
    'del cfg["zero_optimization"]',
    'del other, cfg["zero_optimization"]["stage"]',
    "cfg.update(train_batch_size=4)",
    f"cfg.update({OTHER})",
    f"cfg.update(\n    {OTHER}\n)",
    'cfg.pop("zero_optimization")',
    'cfg.setdefault("fp16", {})["enabled"] = True',
    'cfg.get("zero_optimization", {}).update(stage=3)',
    "cfg.clear()",
    'cfg["seed"] = 1  # gives {"loss": 2.5}',
    "cfg |= extra",
    f"cfg |= {OTHER}",
    f"final = cfg | {OTHER}",
    'final = {**cfg, "seed": 1}',
    'final = {\n    **cfg,\n    "train_batch_size": 4,\n}',
    "final = dict(cfg, train_batch_size=4)",
    "final = {k: v for k, v in cfg.items() if k != name}",
    "cfg = tuned(cfg)",
    "cfg = json.load(file)",
    "deep_merge(cfg, extra)",
    "cfg.zero_optimization.stage = 3",
    'alias = cfg\nalias["seed"] = 1',
    'zero = cfg["zero_optimization"]\nzero["stage"] = 3',
    'zero = cfg["zero_optimization"]\nzero |= extra',
    'mine = copy.deepcopy(cfg)\nmine["seed"] = 1',
    'self.settings = cfg\nself.settings["seed"] = 1',
    'for name, section in cfg.items():\n    section["stage"] = 3',
    'both = [cfg, other]\nboth[0]["seed"] = 1',
    'if large: cfg["seed"] = 1',
    'if large:\n    if new:\n        cfg["seed"] = 1',
    'a = 1; cfg["seed"] = 1',
    'def tune(model, c):\n    zero = c[name]\n    zero["stage"] = 3\n\ntune(net, cfg)',
    'args = Arguments(deepspeed=cfg)\nargs.deepspeed["zero_optimization"]["stage"] = 3',
    "print(1)\n" * 500 + 'cfg["seed"] = 1',
    '```\nIt\'s later (in main) that I do:\n```python\ncfg["seed"] = 1',
    '```\nThen I set `cfg["seed"] = 1` and it hangs.',
]


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit[-40:])
def test_a_config_that_code_changes_is_refused(pasted, edit):
    paste = pasted(f"```python\ncfg = {TEXT}\n{edit}\n")
    assert configs_in(paste) == []
    assert "the config at line 2, and nothing is evaluated" in paste.items[0].problem[1]


@pytest.mark.parametrize(
    "code",
    [
        'c: Dict[str, Any] = TEXT\nc["seed"] = 1',
        'c: dict | None = TEXT\nc["seed"] = 1',
        'self.ds = TEXT\ntrainer.ds["seed"] = 1',
        'a = b = TEXT\na["seed"] = 1',
        'c = (\n    TEXT\n)\nc["seed"] = 1',
        'c = \\\n    TEXT\nc["seed"] = 1',
        'c = json.loads("""\nTEXT\n""")\nc["seed"] = 1',
        'all["big"] = TEXT\nall["big"]["seed"] = 1',
        'def make():\n    return TEXT\n\nc = make()\nc["seed"] = 1',
        'def make():\n    c = TEXT\n    return c\n\nmine = make()\nmine["seed"] = 1',
        'def tune():\n    c["seed"] = 1\n\nc = TEXT\ntune()',
        'if big:\n    c = TEXT\nelse:\n    c = {"train_batch_size": 1}\nc["seed"] = 1',
        "c = TEXT | extra",
        "c = dict(TEXT, seed=1)",
        'c = TEXT\nc = TEXT\nc["seed"] = 1\n> c = TEXT',
        'TEXT\n\nc = json.load(file)\nc["zero_optimization"]["stage"] = 3',
    ],
)
def test_an_edit_is_followed_however_the_config_was_named(pasted, code):
    paste = pasted(code.replace("TEXT", TEXT))
    assert configs_in(paste) == []
    assert paste.items[0].problem[0] == "unresolved_expression"


@pytest.mark.parametrize(
    "code",
    [
        '# config["seed"] = 1',
        'run()  # config["seed"] = 1',
        '"""\nconfig["seed"] = 1\n"""',
        "print(\"config['seed'] = 1\")",
        'assert config["train_batch_size"] == 16',
        'if config["train_batch_size"] >= 16: big = True',
        'size = config["train_batch_size"]\nsize += 1',
        'totals[config["train_batch_size"]] = 1',
        'loader = Loader(data, batch_size=config["train_batch_size"], shuffle=True)',
        "engine, optimizer, _, _ = deepspeed.initialize(\n    model=model,\n    config=config,\n)",
        "model.config.use_cache = False\nwandb.config.update(config)",
        'bar.update(config["train_batch_size"])',
        'run(config)\nresults = {}\nresults["train_batch_size"] = 4\nstate["optimizer"] = 1',
        'os.environ["A"] = json.dumps(config)\nos.environ["B"] = "1"',
        'other_config["seed"] = 1',
        'log = {"size": config["train_batch_size"]}\nlog["loss"] = 1',
        'def step(batch, c):\n    batch["x"] = c["seed"]\n\nstep(first, config)',
        'def collate(config):\n    return 1\n\nitems = {\n    "a": 1,\n}',
    ],
)
def test_code_that_only_uses_a_config_leaves_it_whole(pasted, code):
    paste = pasted(f"config = {TEXT}\n{code}\n", "train.py")
    assert (configs_in(paste), paste.problems) == ([CONFIG], [])


@pytest.mark.parametrize(
    "code",
    [
        "enable_stage3(cfg)",
        "utils.enable_stage3(model, config=cfg)",
        "final = enable_stage3(copy.deepcopy(cfg))",
        "enable_stage3(\n    cfg,\n)",
        'enable_stage3(cfg["zero_optimization"])',
        "alias = cfg\nif big:\n    enable_stage3([alias])",
        "deepspeed.initialize(model=model, config=enable_stage3(cfg))",
        "print(enable_stage3(cfg))",
        "def tune(c):\n    enable_stage3(c)\n\ntune(cfg)",
        "class Runner:\n    def __init__(self, c):\n        enable_stage3(c)\n\nRunner(cfg)",
        "```\n然后调用enable_stage3(cfg)。",
    ],
)
def test_a_config_that_is_passed_to_code_that_is_not_pasted_may_have_changed(pasted, tmp_path, code):
    paste = pasted(f"```python\ncfg = {TEXT}\n{code}\n")
    (item,) = paste.items
    assert "to enable_stage3, which is not pasted, so it may have changed" in item.notes[-1]
    setup = prepare(paste, device="cpu")
    assert "a function that is not pasted" in setup.assumed[-1]
    assert item.doubt in advice.questions(paste, setup)
    with pytest.raises(BadInput, match=r"may have changed.*--line 2"):
        config_to_check(tmp_path / "paste.md")
    assert item.doubt in config_to_check(tmp_path / "paste.md", line=2)[1]


def test_a_pasted_file_may_have_changed_once_a_script_loads_it_and_passes_it_on(pasted):
    script = f"{TEXT}\n\nds_config = json.load(open(path))\n"
    assert "to enable_stage3" in pasted(script + "enable_stage3(ds_config)").items[0].doubt
    assert pasted(script + "deepspeed.initialize(config=ds_config)").items[0].doubt is None


@pytest.mark.parametrize(
    "code",
    [
        "engine, *_ = deepspeed.initialize(model=model, config_params=cfg)",
        "args = Seq2SeqTrainingArguments(deepspeed=cfg)\nTrainer(model, args).train()",
        "keep = HfDeepSpeedConfig(cfg)",
        "Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=cfg))",
        "with deepspeed.zero.Init(config_dict_or_path=cfg):\n    build()",
        "json.dump(cfg, file)\nsend(json.dumps(cfg))",
        'print(cfg)\nlogger.info("%s", cfg)\nwandb.init(config=cfg)',
        'load(size=cfg["train_batch_size"])',
        'describe(**cfg["zero_optimization"])',
        "def start(c):\n    return deepspeed.initialize(config=c)\n\nstart(cfg)",
        "class Runner:\n    def __init__(self, c):\n        print(c)\n\nRunner(cfg)",
        "# enable_stage3(cfg)",
        "```\nWith this config (cfg) it hangs. 配置（cfg）如上。",  # noqa: RUF001
    ],
)
def test_well_known_and_pasted_functions_raise_no_doubt(pasted, code):
    (item,) = pasted(f"```python\ncfg = {TEXT}\n{code}\n").items
    assert (item.values, item.doubt) == (CONFIG, None)


@pytest.mark.parametrize(
    "comment",
    [
        f"# old = {OTHER}",
        f"steps = 1  # {OTHER}",
        f"> // {OTHER}",
        f"/* before:\n{OTHER}\n*/",
        f"<!-- For example:\n```\n{OTHER}\n```\n-->",
        f"```python\n'''\nold = {OTHER}\n'''\n```",
        '# {\n#   "train_batch_size": 4,\n#   "fp16": {"enabled": true}\n# }',
        "# distributed_type: DEEPSPEED\n# zero_stage: 3",
        "# zero_optimization_stage ...... 3",
        "# deepspeed==0.9.0",
        "## deepspeed==0.9.0",
    ],
)
def test_nothing_is_read_from_a_comment(pasted, comment):
    for text in (f"{comment}\n{TEXT}", f"{TEXT}\n{comment}"):
        assert [item.values for item in pasted(text).items] == [CONFIG]


@pytest.mark.parametrize(
    "text",
    [
        f"As in #1234, and https://example.org/a#b, I use {TEXT}",
        f"## Config\nrm -r out/*\n{TEXT}",
        f"root@box:/work# echo '{TEXT}' > ds.json",
        f"| mine | {TEXT} |",
        f'"deepspeed": {TEXT},\n"seed": 1\n}}',
        f"{TEXT}\nNote: it hangs.",
        f"{TEXT} // was {OTHER}",
        TEXT.replace(", ", ",\n// SamplesPerSec=3 and {'loss': 1.0}\n# train_batch_size ... 4\n"),
    ],
)
def test_marks_near_a_config_leave_it_whole(pasted, text):
    assert [item.values for item in pasted(text).items] == [CONFIG]


def test_a_brace_in_a_string_closes_nothing(pasted):
    assert configs_in(pasted('{"name": "}",\n"train_batch_size": 8}')) == [
        {"name": "}", "train_batch_size": 8}
    ]


def test_a_precision_in_a_comment_is_no_precision():
    paste = read(PASTES / "commented_precision.yaml")
    assert [item.values["precision"] for item in paste.items] == [None]
    assert choice.resolved_values(paste) == {"zero_optimization.stage": 2}


@pytest.mark.parametrize("written", ["1e-1", "'1e-1'", "1.0E-1", ".1", "+0.1", "0.1 #1 before"])
def test_yaml_numbers_are_converted_as_accelerate_converts_them(pasted, written):
    config = choice.as_config(pasted(YAML.replace("1e-1", written)).items[0])
    assert (config["gradient_clipping"], config["zero_optimization"]) == (0.1, {"stage": 2})
    assert (config["bf16"], config["fp16"]) == ({"enabled": True}, {"enabled": False})


def test_a_setting_in_a_sentence_is_no_part_of_the_file(pasted):
    (item,) = pasted(f"With mixed_precision: fp16 it is worse.\n\n{YAML}").items
    assert (item.line, item.values["precision"]) == (3, "bf16")


def test_a_precision_that_cannot_be_run_is_carried_by_name(pasted):
    paste = read(PASTES / "fp8.yaml")
    config = choice.as_config(paste.items[0])
    assert (config["mixed_precision"], config["bf16"]) == ("fp8", {"enabled": True})
    assert choice.resolved_values(paste)["mixed_precision"] == "fp8"
    assert choice.as_config(pasted(YAML.replace("bf16", "FP4")).items[0])["mixed_precision"] == "fp4"
    assert "mixed_precision" not in choice.as_config(pasted(YAML).items[0])


@pytest.mark.parametrize("between", ["", "\n", "---\n", "The other:\n", "\nAnd this is the other one.\n\n"])
def test_an_fsdp_set_up_beside_deepspeeds_lends_it_nothing(pasted, between):
    paste = pasted((PASTES / "fsdp.yaml").read_text() + between + YAML)
    (item,) = choice.config_items(paste)
    assert (item.values["zero_stage"], choice.world_size(paste, item), paste.problems) == (2, 2, [])
    with pytest.raises(BadInput, match="FSDP"):
        choice.config_items(paste, line=1)


@pytest.mark.parametrize(
    ("sentence", "releases"),
    [
        ((PASTES / "peft_version.md").read_text(), ["0.15.1"]),
        ("I use DeepSpeed 0.15.1 with somelib v0.3.1 and 0.3.2.", ["0.15.1"]),
        ("On DeepSpeed 0.15.1 I upgraded somelib from 0.10.0 to 0.11.1.", ["0.15.1"]),
        ("I have deepspeed==0.15.1 with trl==0.9.6 and `peft` (0.11.1) here.", ["0.15.1"]),
        ("I use DeepSpeed 0.15.1 and version 0.11.1 of peft.", ["0.15.1"]),
        ("I use DeepSpeed 0.15.1 and deepspeed-mii 0.2.3 here.", ["0.15.1"]),
        ("DeepSpeed 0.15.1 with peft 0.11.1 fails, but works with 0.10.0.", ["0.15.1"]),
        ("With peft 0.11.1, DeepSpeed 0.15.1 fails and 0.14.4 works.", ["0.15.1", "0.14.4"]),
        ("The loss is wrong on DeepSpeed 0.15.1 with ZeRO-3, but not on 0.14.4.", ["0.15.1", "0.14.4"]),
        ("deepspeed==0.15.1  # was deepspeed==0.14.4", ["0.15.1"]),
        ("# DeepSpeed 0.15.1 hangs", ["0.15.1"]),
    ],
)
def test_another_packages_version_is_not_deepspeeds(pasted, sentence, releases):
    assert choice.releases_named(pasted(sentence)) == releases


def calls_to(function):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ('{"train_batch_size": 8,\n', '"key_N": $VAR_N,\n', "}"),
        ('{"train_batch_size": 8, ', '"key_N": ${VAR_N}, ', "}"),
        ('{"train_batch_size": 8, // a\n', '"key_N": True,\n', "}"),
        ('c = {"train_batch_size": 8,\n', '"key_N": args.value_N,\n', "}"),
        (f"c = {TEXT}\n", "alias_N = c\n", ""),
    ],
    ids=["placeholders", "on one line", "python's words", "expressions", "aliases"],
)
def test_work_grows_in_line_with_the_text(pasted, start, repeated, end):
    def work(count):
        text = start + "".join(repeated.replace("N", str(n)) for n in range(count)) + end
        return calls_to(lambda: pasted(text))

    assert work(2000) < 4.5 * work(500)
