"""What a worker prints, warns of and logs. This process plays both parts, one after the other."""

import logging
import pickle
import sys
import warnings

import pytest

from tpu_magic.cluster.output import OutputSettings, capturing_output
from tpu_magic.common.notices import notify

pytestmark = pytest.mark.once


def show(items):
    for item in items:
        item()


def said_by(*jobs):
    said = []
    with capturing_output(pickle.loads(pickle.dumps(OutputSettings.current()))) as captured:
        for job in jobs:
            job()
            said += pickle.loads(pickle.dumps(captured.take()))
    return said


def test_each_stream_is_repeated_and_a_handler_of_the_first_job_serves_the_next(capsys):
    handlers = []
    said = said_by(
        lambda: (print("out"), handlers.append(logging.StreamHandler())),
        lambda: handlers[0].handle(logging.makeLogRecord({"msg": "later"})),
    )
    assert capsys.readouterr() == ("", "")
    show(said)
    assert capsys.readouterr() == ("out\n", "later\n")


def test_warnings_meet_the_callers_filters_and_show_once_for_all_workers():
    class Own(UserWarning):
        pass

    def job():
        warnings.warn("wanted", Own, stacklevel=1)
        warnings.warn("unwanted", FutureWarning, stacklevel=1)
        notify("ours, which the result carries")

    workers = [said_by(job), said_by(job)]
    with warnings.catch_warnings(record=True, action="default") as caught:
        warnings.filterwarnings("ignore", category=FutureWarning, module=__name__)
        for said in workers:
            show(said)
    assert [(str(w.message), w.category, w.filename) for w in caught] == [("wanted", Own, __file__)]


def test_a_warning_that_is_an_error_here_is_one_on_a_worker():
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        output_settings = OutputSettings.current()
    with capturing_output(output_settings), pytest.raises(RuntimeWarning):
        warnings.warn("overflow", RuntimeWarning, stacklevel=1)


def test_logs_reach_the_callers_handlers_at_its_levels(caplog):
    logger = logging.getLogger("a.notebook")
    with caplog.at_level(logging.INFO, "a.notebook"):
        output_settings = OutputSettings.current()
    with capturing_output(output_settings) as captured:
        logger.debug("too fine")
        logger.info("rate %s", lambda: sys.exit("cannot be pickled"))
        try:
            int("seven")
        except ValueError:
            logger.exception("failed")
    assert not caplog.records
    show(pickle.loads(pickle.dumps(captured.take())))
    assert [(r.name, r.levelname) for r in caplog.records] == [
        ("a.notebook", "INFO"),
        ("a.notebook", "ERROR"),
    ]
    assert "rate <function" in caplog.text
    assert "ValueError: invalid literal" in caplog.text
