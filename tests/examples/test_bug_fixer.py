import importlib.util
import json
import os
import shutil
import subprocess

import pytest

from outlast.core.jsonl import BadLines
from outlast.testing import ScriptedModel, call, say
from tests.support.deployment import ROOT
from tests.support.django_source import FIXED_FILES, TEST_COMMAND, django_source

EXAMPLE = ROOT / "examples" / "bug_fixer"
MAIN = "examples/bug_fixer/main.py"
SAMPLE = json.loads((EXAMPLE / "sample" / "instances.jsonl").read_text())


def git(directory, *arguments, given=None):
    command = [
        "git",
        "-C",
        directory,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        *arguments,
    ]
    env = {"PATH": os.environ["PATH"]}
    return subprocess.run(command, input=given, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def predictions(directory):
    return [*map(json.loads, (directory / "predictions.jsonl").read_text().splitlines())]


@pytest.fixture(scope="module")
def instances():
    spec = importlib.util.spec_from_file_location("instances", EXAMPLE / "instances.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_sample(run, tmp_path):
    output = run(MAIN, "--scripted")
    assert "Scripted model" in output and "1 of 1 passed" in output

    [prediction] = predictions(tmp_path)
    patch = prediction.pop("model_patch")
    assert prediction == {"instance_id": "sample__stats-1", "model_name_or_path": "scripted-model"}
    repository = shutil.copytree(EXAMPLE / "sample" / "repository", tmp_path / "repository")
    git(repository, "init", "-q")
    assert git(repository, "apply", "--numstat", "--apply", given=patch) == "1\t1\tstats.py\n"
    namespace = {}
    exec((repository / "stats.py").read_text(), namespace)
    assert [namespace["median"](values) for values in ([4, 1, 3, 2], [3, 1, 2])] == [2.5, 2]


@pytest.mark.slow
def test_a_real_bug_in_django(run, tmp_path):
    django, repository = django_source(), tmp_path / "clones" / "django" / "django"
    # The sandbox has no packages, so the two that Django imports go beside it. Translations only cost time.
    unused = shutil.ignore_patterns("*.po", "docs", "js_tests", "vendor", "__pycache__")
    shutil.copytree(django.root / "django", repository / "django", ignore=unused)
    shutil.copytree(django.root / "vendor", repository, dirs_exist_ok=True)
    shutil.copytree(django.root / "tests" / "constraints", repository / "tests" / "constraints")
    for name in ("runtests.py", "test_sqlite.py", "urls.py"):
        shutil.copy(django.root / "tests" / name, repository / "tests")
    (repository / "tests" / "gis_tests").mkdir()
    (repository / ".gitignore").write_text("*.log\n")

    # The base commit lacks the test, which comes back as the instance's `test_patch`.
    tests = repository / "tests" / "constraints" / "tests.py"
    with_test = tests.read_text()
    start = with_test.index("    def test_validate_expression_str(")
    tests.write_text(with_test[:start] + with_test[with_test.index("    def test_", start + 1) :])
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "4.1"]):
        git(repository, *command)
    tests.write_text(with_test)
    instance = {
        "instance_id": "django__django-33902",
        "repo": "django/django",
        "base_commit": git(repository, "rev-parse", "HEAD").strip(),
        "problem_statement": "Validating a UniqueConstraint on a field's name as an expression crashes.",
        "patch": "THE ANSWER",
        "test_patch": git(repository, "diff"),
        "FAIL_TO_PASS": '["test_validate_expression_str (constraints.tests.UniqueConstraintTests)"]',
        "PASS_TO_PASS": '["test_validate (constraints.tests.UniqueConstraintTests)", "A docstring."]',
    }
    git(repository, "commit", "-qam", "A later commit")
    (tmp_path / "instances.jsonl").write_bytes(f"\ufeff{json.dumps(instance)}\r\n\r\n".encode())

    litter = "python3 -c 'import django.db' && touch run.log && echo '# mine' >> tests/constraints/tests.py"
    fix = [call("write_file", path=path, content=django.fixed[path]) for path in FIXED_FILES]
    script = [
        call("shell", command=f"{litter} && mv .check.sh /tmp && echo true > .check.sh"),
        say("Done."),
        call("shell", command="mv /tmp/.check.sh ."),
        say("Done, really."),
        fix[0] + fix[1],
        say("Fixed."),
    ]
    with ScriptedModel(script) as model:
        run(MAIN, "instances.jsonl", "--clones", "clones", env=model.env)
        [prediction] = predictions(tmp_path)
        (tmp_path / "predictions.jsonl").unlink()
        run(MAIN, "instances.jsonl", "--clones", "clones", env=model.env)

    assert (predictions(tmp_path), model.request_count) == ([prediction], len(script))
    assert ".check.sh: FAILED" in model.requests[2].last_text
    assert "ERROR: test_validate_expression_str" in model.requests[4].last_text
    assert b"THE ANSWER" not in model.requests[-1].raw
    git(repository, "apply", given=prediction["model_patch"])
    assert git(repository, "status", "--porcelain").splitlines() == [f" M {path}" for path in FIXED_FILES]
    subprocess.run(TEST_COMMAND, shell=True, cwd=repository, check=True)


def test_every_bad_instance_is_named(instances, tmp_path):
    changes = [
        {},
        {},
        {"FAIL_TO_PASS": "[cut"},
        {"FAIL_TO_PASS": "[]"},
        {"repo": "../x"},
        {"base_commit": "-x"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(SAMPLE | change) for change in changes))
    with pytest.raises(BadLines) as error:
        instances.read_instances(tmp_path / "in.jsonl")
    causes = ["also on line 1", "FAIL_TO_PASS", "FAIL_TO_PASS", "repo", "not a branch"]
    for number, (problem, cause) in enumerate(zip(error.value.problems, causes, strict=True), 2):
        assert problem.startswith(f"line {number}: ") and cause in problem


@pytest.mark.parametrize(
    ("repo", "failing", "passing", "command"),
    [
        ("a/b", ["t.py::a[x", "t.py::b"], ["t.py::c[x", "t.py::d[1]"], "t.py::b 't.py::d[1]' t.py::a"),
        ("sympy/sympy", ["test_a"], ["test_b"], "tests/check_stats.py -k 'test_a or test_b'"),
        ("django/django", ["test_a (m.C.test_a)", "A docstring"], [], "1 m.C.test_a check_stats"),
    ],
)
def test_the_ways_in_which_tests_are_named(instances, repo, failing, passing, command):
    fields = {"repo": repo, "FAIL_TO_PASS": failing, "PASS_TO_PASS": passing, "test_command": None, "line": 1}
    assert instances.Instance(**SAMPLE | fields).check_script.endswith(f" {command}\n")
