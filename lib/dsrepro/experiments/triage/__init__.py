"""From what a reporter pasted to a run, leads and questions. Start with `setup.py`.

Paste -> Case -> Adapter -> small Run -> Findings -> sentences, leads and questions

setup.py       The entry points: `config_to_check` for a command's file, and `prepare` for the notebook.
choice.py      Which config, release and number of ranks the paste speaks of.
launches.py    Which command or YAML file started the job, and what that asks of Trainer.
case.py        Pairs that config with that launch, and says where they conflict and what stays open.
adapt.py       Makes the config safe to run, and fills in its "auto". `check` stops here.
small_run.py   Scales the config down to a small model, and sends it through Trainer if the reporter did.
complaint.py   What the reporter complains of. `experiments/complaints.py` then tests that.
logs.py        Figures and remarks from the pasted logs.
reading.py     What the findings mean for the reporter.
advice.py      Leads, and the questions that are left.
"""
