"""Builds an issue's report at reduced size, and reads it."""

from support import assert_report_is_whole, dsrepro, result_in


def report(home, name, given):
    options = [word for key, value in given.items() for word in ("-p", f"{key}={value}")]
    ran = dsrepro("report", name, *options, "--profile", "full", "--device", "cpu", cwd=home)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    (folder,) = (home / "reports").glob(f"{name}*")
    assert_report_is_whole(folder, has_memory=name == 3901)
    return folder, result_in(folder)


def answer(result, words):
    (given,) = [each["answer"] for each in result["findings"] if words in each["question"]]
    return given
