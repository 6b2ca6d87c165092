"""`--help` lists each flag once, under headings, with the few that most people need first."""

import re

import pytest
import typer

from flagprompt.cli import app

COMMANDS = typer.main.get_command(app).commands


def sections(text):
    """The flags under each heading, in order."""
    found = re.findall(r"^(\S.*):\n((?: .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"^  (--[\w-]+)", body, re.MULTILINE) for heading, body in found}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_listed_once_in_a_short_section(cli, command):
    listed = sections(cli(command, "--help").out).values()
    flags = [flag.opts[0] for flag in COMMANDS[command].params if flag.param_type_name == "option"]
    assert sorted(flag for section in listed for flag in section) == sorted([*flags, "--help"])
    assert max(map(len, listed)) <= 12


@pytest.mark.parametrize(
    ("command", "first"),
    [
        ("train", "--train --out --task --model --method --revision --seed --overwrite --help"),
        ("predict", "--data --run --labels --task --model --revision --out --overwrite --help"),
        ("evaluate", "--data --run --labels --task --model --revision --json --confusion --overwrite --help"),
    ],
)
def test_the_main_flags_come_first(cli, command, first):
    assert next(iter(sections(cli(command, "--help").out).items())) == ("Main options", first.split())


@pytest.mark.parametrize("columns", [80, 120])
def test_help_fills_the_terminals_width(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert columns - 10 < max(map(len, cli("train", "--help").out.splitlines())) <= columns
