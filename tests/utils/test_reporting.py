import io

import rich

from flagprompt.utils.reporting import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_bars_leave_the_hosts_console_alone(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(rich, "_console", rich.get_console().__class__(width=33))
    monkeypatch.setenv("TERM", "xterm")
    with progress("outer", 2) as advance, progress("inner", 2):
        advance(1)
    assert "outer" in terminal.getvalue()
    assert (rich.get_console().stderr, rich.get_console().width) == (False, 33)
