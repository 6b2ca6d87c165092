"""`python -m benchmarks` runs, and gives every table of docs/performance.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))  # the benchmarks are not installed with the package

from benchmarks import ROOT
from benchmarks.__main__ import CASES, build_parser, main
from benchmarks.context import Context
from benchmarks.published import PAGE, figure

COMMAND = re.compile(r"`python -m benchmarks ([^`]+)`")


def test_the_listing_names_every_case_without_importing_torch():
    words = [sys.executable, "-X", "importtime", "-m", "benchmarks"]
    listing = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"^ {4}(\S+)", listing.stdout, re.MULTILINE) == list(CASES)
    assert not re.search(r"\| +torch$", listing.stderr, re.MULTILINE)


def test_each_table_follows_its_command_and_its_hardware():
    *introductions, _ = re.split(r"(?:^\|.*\n)+", PAGE.read_text("utf-8"), flags=re.MULTILINE)
    assert len(introductions) > 10
    for text in (" ".join(each.rpartition("\n#")[2].split()) for each in introductions):
        assert COMMAND.search(text), text
        assert re.search("AVX2 machine|AMD EPYC|Xeon|NVIDIA", text), text


def test_the_pages_commands_are_valid_and_cover_every_case():
    commands = COMMAND.findall(PAGE.read_text("utf-8"))
    assert {build_parser().parse_args(shlex.split(command)).case for command in commands} == set(CASES)


def test_the_pages_means_are_those_of_its_sets():
    from benchmarks.chart import RUNS

    sets = ("SST-5", "CR", "Emotion", "AG News", "TREC", "Banking77")
    for row in (*RUNS.values(), "SetFit", *(f"{row}, times SetFit's speed" for row in RUNS.values())):
        assert figure(row, "Mean") == pytest.approx(sum(figure(row, name) for name in sets) / 6, rel=0.005)


def test_the_chart_finds_its_points_on_the_page():
    from benchmarks.chart import TITLES, points

    for name in TITLES:
        *_, fast, setfit = points(name)
        assert fast.rows_a_second > setfit.rows_a_second


def test_a_figure_is_held_against_its_target(tmp_path, capsys):
    for bound in ({"least": 2}, {"least": 3}, {"most": 2}, {"most": 1}, {}):
        Context(tmp_path).compare("speed", 2, **bound)
    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["met)", "MISSED)", "met)", "MISSED)", "2.00x"]


def test_an_unknown_part_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no part 'mnli'; it has sst5, cr"):
        main(["auto", "--data", str(tmp_path), "--only", "cr", "mnli"])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("auto --only cr --samples 2 --smoke", r"cr: runs whose 95% interval holds their test score +\d of 2"),
        ("speed --only scoring --smoke", r"scoring RTE: times the careful loop +\d"),
        ("lm-bff --dry-run --smoke", "rte: rte, finetune, pattern 0, seed 42 +to run"),
    ],
)
def test_a_case_runs_on_tiny_models(data, capsys, command, expected):
    main([*command.split(), "--data", str(data)])
    assert re.search(expected, capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
@pytest.mark.parametrize("name", CASES)
def test_every_case_runs(request, capsys, name):
    data = ["--data", str(request.getfixturevalue("data"))] if "data" in CASES[name].options else []
    main([name, "--smoke", *data])
    _machine, *figures = capsys.readouterr().out.splitlines()
    assert figures
