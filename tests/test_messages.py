"""A script or a notebook that has not set up logging still hears of dropped rows."""

import logging

import support
from meshloom.core import parse_recipe
from meshloom.core.utils.console import log

ROWS = [{"prompt": "a", "response": "b"}, {"prompt": "c", "response": ""}]


def _train(folder):
    support.train(parse_recipe(support.tiny_values(folder) | {"data": {"train": ROWS}}))


def test_without_logging_the_messages_are_printed(tmp_path, capsys, monkeypatch):
    for name, value in {"handlers": [], "propagate": False, "level": logging.NOTSET}.items():
        monkeypatch.setattr(log, name, value)
    _train(tmp_path)
    assert "empty" in capsys.readouterr().err
    assert (log.handlers, log.level) == ([], logging.NOTSET)


def test_a_programs_own_logging_gets_them_alone(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    with caplog.at_level(logging.INFO, "meshloom"):
        _train(tmp_path)
    assert "empty" in caplog.text
    assert "empty" not in capsys.readouterr().err
