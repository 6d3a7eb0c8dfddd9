"""The options for reading a log."""

import argparse
from typing import get_args

from jaxfd.core.status import OnError


def configure_following(parser: argparse.ArgumentParser) -> None:
    """Add a log that may be a stream, and the options for following it step by step."""
    parser.add_argument("log", metavar="LOG.csv", help="the log, or - to follow standard input")
    parser.add_argument(
        "--on-error",
        choices=get_args(OnError),
        help="at a step that cannot be computed: stop (raise, the default), give no result from "
        "there on (nan), or count the reading as missing (skip)",
    )
    parser.add_argument(
        "--state", metavar="FILE", help="go on from this saved state if it exists, and save to it"
    )
    configure_log(parser)


def configure_log(parser: argparse.ArgumentParser) -> None:
    """Add the options for reading any log."""
    parser.add_argument(
        "--by", metavar="NAME", help="the column that names units, each with a run of its own"
    )
    group = parser.add_argument_group("where the log leaves room for doubt")
    group.add_argument("--time-column", metavar="NAME", help="the column of times")
    group.add_argument(
        "--no-time-column", dest="time_column", action="store_const", const=False, help="use none"
    )
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the mark: . or ,")
    group.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="01/02/2024 is in February"
    )
    group.add_argument("--timezone", metavar="ZONE", help="of local times, such as Europe/Paris")
    group.add_argument(
        "--missing",
        action="append",
        metavar="CODE",
        help="a code for no value, such as -9999. Repeat it for several, or give none",
    )
    group.add_argument("--encoding", metavar="NAME", help="of the log, such as latin-1")


def configure_steps(parser: argparse.ArgumentParser) -> None:
    """Add the options for a log whose rows are the steps of a model."""
    parser.add_argument("--period", metavar="TIME", help="the model's step, such as 60 or 15min")
    parser.add_argument(
        "--hold",
        action=argparse.BooleanOptionalAction,
        help="inputs keep their last value over a gap or an empty cell",
    )
    parser.add_argument(
        "--resample",
        action=argparse.BooleanOptionalAction,
        help="put uneven or repeated times on the period, with the mean of each step's readings",
    )
