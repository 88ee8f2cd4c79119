import io
import re
import sys

import pytest

from bayesrobust import progress


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


def run_progress_bar(monkeypatch, stream, enabled=True):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", -1.0)
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.Progress(enabled) as bar:
        bar.start_stage("Searching", 1000)
        bar.add_steps(900)
        bar.start_stage("Sampling", 10)
        bar.add_steps()
        if bar._bar is not None:
            bar._bar.refresh()


@pytest.mark.parametrize("stream_class", [TerminalStream, NotebookStream])
def test_bar_is_shown_on_interactive_stream_without_negative_values(monkeypatch, stream_class):
    run_progress_bar(monkeypatch, stream := stream_class())
    assert "Sampling" in stream.getvalue() and "1/10" in stream.getvalue()
    assert not re.search(r"-\d", stream.getvalue())


def test_bar_is_hidden_for_files_and_when_disabled(monkeypatch, tmp_path):
    with (tmp_path / "log").open("w") as log:
        run_progress_bar(monkeypatch, log)
    run_progress_bar(monkeypatch, None)
    run_progress_bar(monkeypatch, terminal := TerminalStream(), enabled=False)
    assert (tmp_path / "log").read_text() == terminal.getvalue() == ""
