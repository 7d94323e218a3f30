"""Audits one DeepSpeed release: checks it in many set-ups, and groups what fails by its cause.

A *factor* is a setting that the audit varies, such as the ZeRO stage, and a *level* is one of its values. A
*set-up* gives each factor a level. `notebooks/release_audit.ipynb` drives the audit. Open `survey.py` first.

    parts.py    lists the factors and levels, and turns a set-up into a `Run`.
    pairs.py    chooses few set-ups that between them hold every pair of levels.
    survey.py   checks those set-ups, and follows up each group of failures.
    groups.py   groups the failures by cause, and writes them out as draft issues and as JUnit XML.
"""
