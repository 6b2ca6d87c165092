"""Every export has a real type and a docstring whose example runs."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flagprompt
from flagprompt import FlagpromptError, PromptOptions, TrainingOptions, fit
from samples import reviews, two_patterns

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", flagprompt.__all__)
def test_an_export_is_documented_and_its_example_runs(checkout, name):
    export = getattr(flagprompt, name)
    text = export.__doc__
    if inspect.isfunction(export):
        signature = inspect.signature(export)
        assert [each for each in signature.parameters if not re.search(rf"^ +\**{each}:", text, re.MULTILINE)] == []
        assert "Returns:" in text or signature.return_annotation in (None, "None")
    assert f"::: flagprompt.{name}\n" in (ROOT / "docs" / "reference.md").read_text("utf-8")
    examples = doctest.DocTestFinder().find(export, name, globs={name: export})
    results = [doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(each) for each in examples]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.slow
def test_a_type_checker_knows_the_exports_and_their_keywords(tmp_path):
    lines = [f"reveal_type(flagprompt.{name})" for name in flagprompt.__all__]
    lines += [
        "flagprompt.Trainer(stepz=1)",
        "flagprompt.ClozeClassifier(steps='1')",
        "flagprompt.fit('rte', [], stepz=1)",
    ]
    (tmp_path / "user.py").write_text("\n".join(["import flagprompt", *lines]))
    words = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    out = subprocess.run(words, cwd=ROOT, capture_output=True, text=True).stdout
    types = re.findall(r'Revealed type is "(.*)"', out)
    assert len(types) == len(flagprompt.__all__)
    assert "Any" not in types
    assert out.count('Unexpected keyword argument "stepz"') == 2
    assert 'Argument "steps" to "ClozeClassifier" has incompatible type' in out


def test_fit_takes_flat_keywords(tiny):
    given = {"method": "finetune", "model": tiny("bert")}
    flat = fit(two_patterns(), reviews(), pattern=1, steps=2, options=TrainingOptions(lr=0.01), **given)
    grouped = fit(
        two_patterns(),
        reviews(),
        prompt=PromptOptions(pattern=(1,)),
        options=TrainingOptions(steps=2, lr=0.01),
        **given,
    )
    assert flat.training["settings"] == grouped.training["settings"]
    with pytest.raises(FlagpromptError, match=r"unknown option 'stepz' \(did you mean 'steps'"):
        fit(two_patterns(), reviews(), stepz=2)
