"""What do the findings on a pasted config mean for its reporter?

Triage checks the config twice. Here and in experiments/complaints.py, `theirs` is the finding on the
reporter's release and `today` the one on the release in this Python. They are the same finding if only one
release ran. This file words each finding, says what to do given both, and lists the `doubts` that hold a
verdict back.
"""

from collections.abc import Sequence

from dsrepro.analysis.difference.finding import only_races
from dsrepro.experiments.triage.choice import (
    other_releases,
    packages_named,
    releases_named,
    unpublished_releases,
)
from dsrepro.experiments.triage.setup import Setup
from dsrepro.intake.paste import Paste
from dsrepro.launch.releases import index
from dsrepro.system.errors import BadInput, PlainError
from dsrepro.values.finding import Finding
from dsrepro.values.release_name import normal_release, own_release, short_name


def their_release(paste: Paste) -> tuple[str | None, str]:
    """Returns the one release that the paste names, or None with a sentence if that cannot be run."""
    named = releases_named(paste)
    if len(named) != 1:
        return None, ""
    try:
        version = normal_release(named[0])
        index.between(version, version)  # This raises if no such release was published.
    except BadInput as error:
        return None, f"The paste names {named[0]}, which was not run. {error}"
    except PlainError:
        pass  # With no package index, the release may still be in the cache.
    return named[0], ""


def release_of(finding: Finding) -> str:
    """Names the release that the finding is about, as in "DeepSpeed 0.18.2"."""
    record = finding.records[0]
    run = record.run
    version = record.provenance.get("deepspeed")
    if not version:
        # The run did not get far enough to report its version.
        return f"DeepSpeed {short_name(run.release)}" if run.release or not run.python else "their DeepSpeed"
    # Two runs can be on one release, and a report must tell them apart.
    if version == own_release() and run.python:
        return f"DeepSpeed {version} with the reporter's packages"
    if version == own_release() and run.release and short_name(run.release) != version:
        return f"DeepSpeed {version} from {short_name(run.release)}"
    return f"DeepSpeed {version}"


def sentence(finding: Finding) -> str:
    """Words a finding on the pasted config, with its release."""
    where = release_of(finding)
    if only_races(finding):
        return f"This config has a stream race on {where}: {finding.why}."
    if finding.verdict == "differs":
        return f"This config differs from plain PyTorch on {where}: {finding.why}."
    if finding.verdict == "agrees":
        return f"On {where}, {finding.why}."
    if finding.verdict == "crashed":
        return f"This config crashes on {where}. {finding.summary}"
    return f"{finding.summary} So {where} gets no verdict."


def beside_theirs(today: Finding, theirs: Finding) -> str:
    """Words today's finding for a reader who has just read the one on their release."""
    is_same = (today.verdict, today.why) == (theirs.verdict, theirs.why)
    return f"The same holds on {release_of(today)}." if is_same else sentence(today)


def doubts(
    paste: Paste, setup: Setup, ran_theirs: bool, is_release_given: bool, checked: Sequence[Finding] = ()
) -> str:
    """Says where our run may not be the reporter's, or returns "" if nothing suggests that.

    With any doubt, agreement says nothing of the reporter's run, and a difference may not be theirs.
    `is_release_given` means that the user chose the release. The first of `checked` is the finding on it.
    """
    sentences = []
    named = releases_named(paste)
    others = other_releases(paste)
    # A difference shows that a bad release was run. Agreement may only show that it was the good one.
    departs = bool(checked and checked[0].departs)
    if not ran_theirs:
        sentences.append(f"The reporter's own release was not run: {_why_not_run(paste)}.")
    elif not is_release_given:
        if not releases_named(paste, stated_only=True):
            sentences.append(
                f"{named[0]} is named only in a sentence, and was assumed to be the release that fails."
            )
        if others and not departs:
            sentences.append(
                f"The paste also names {' and '.join(others)}, which may be the release that fails."
            )
    not_run = _front_ends_not_run(paste, checked[0]) if checked and not departs else ""
    if not_run:
        sentences.append(f"The reporter's {not_run} did not run, and the cause may lie there.")
    if setup.assumed:
        sentences.append(f"The paste does not state {' or '.join(setup.assumed)}, so that was assumed.")
    if setup.left_out:
        sentences.append(f"Not tested: {'; '.join(setup.left_out)}.")
    return " ".join(sentences)


def _front_ends_not_run(paste: Paste, theirs: Finding) -> str:
    """Names the pasted versions of transformers and accelerate that our run did not have.

    These scale the loss and end the steps, so a run with other versions says little of theirs.
    """
    named = packages_named(paste)
    named.pop("peft", None)
    if not named:
        return ""
    record = theirs.records[0]
    if record.run.abilities.trainer and record.run.python:
        return ""  # That interpreter has the reporter's packages.
    ran = record.provenance if record.run.abilities.trainer else {}
    return " and ".join(f"{name} {version}" for name, version in named.items() if ran.get(name) != version)


def _why_not_run(paste: Paste) -> str:
    named = releases_named(paste)
    if len(named) > 1:
        return f"the paste names {' and '.join(named)}, so choose one with -p release="
    unpublished = named or unpublished_releases(paste)
    if unpublished:
        return f"the paste names {' and '.join(unpublished)}, which is not a published release"
    unclear = other_releases(paste)
    if unclear:
        return (
            f"the paste has {' and '.join(unclear)}, but not as a whole version that is plainly DeepSpeed's"
        )
    return "none was found in the paste"


def what_to_do(theirs: Finding, today: Finding) -> str:
    """Advises the reporter, by whose fault it is and by whether today's release still has it."""
    if theirs.origin == "your_code" and theirs.traceback:
        return "Fix the error in the workload or the config, whose traceback is in the report."
    if theirs.origin == "your_code" and theirs.non_finite:
        return "Look for the NaN's cause in the model, the data or the settings, and not in DeepSpeed."
    if theirs.departs and today.verdict == "agrees":
        version = today.records[0].provenance["deepspeed"]
        upstream = _resembles_upstream(theirs)
        return f"Upgrade to {version}.{upstream} `dsrepro bisect` can find the first good release."
    if today.verdict == "differs":
        remedies = [cause.remedy for cause in today.causes if cause.remedy]
        workaround = f" In our runs, {' and '.join(remedies)} removed the difference." if remedies else ""
        upstream = _resembles_upstream(today)
        return f"It is still in {release_of(today)}, so please report it.{workaround}{upstream}"
    return "Please answer the questions below."


def _resembles_upstream(finding: Finding) -> str:
    links = dict.fromkeys(cause.upstream for cause in finding.causes if cause.upstream)
    return f" It resembles {' and '.join(links)}." if links else ""
