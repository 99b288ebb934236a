"""What rank 0 tells the user about the compression in effect."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping

from hvd_sparse.codecs import Spec
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.link import VARIABLE, Link

_logger = logging.getLogger("hvd_sparse")


def describe(
    ranks: int, config: Config, lossy: Mapping[str, Spec], momentum: str, link: Link | None
) -> str:
    methods = [
        f"{config.with_decay(spec)} on {count} tensor{'s' * (count > 1)}"
        for spec, count in Counter(lossy.values()).items()
    ]
    otherwise = "nothing is compressed" if config.rules.compressor is None else config.rules
    chosen_by = f", chosen by {config.rules}" if config.autos else ""
    return (
        f"hvd_sparse on {ranks} ranks: {' and '.join(sorted(methods)) or otherwise}{chosen_by};"
        f" staleness={config.staleness}; warmup_steps={config.warmup_steps};"
        + f" local_steps={config.local_steps};" * (config.local_steps > 1)
        + f" a long link, {VARIABLE}={link};" * (link is not None)
        + f" momentum={config.momentum}: {momentum}"
    )


def announce(line: str, *, is_first: bool) -> None:
    """Logs the line. The first is printed, unless the script has set up a log for it."""
    is_logged = _logger.isEnabledFor(logging.INFO) and _logger.hasHandlers()
    if is_first and not is_logged and _logger.level == logging.NOTSET and not _logger.disabled:
        print(line, file=sys.stderr, flush=True)
    else:
        _logger.info("%s", line)


def warn_of_nvlink(config: Config) -> None:
    _logger.warning(
        "hvd_sparse: all ranks are on one node's NVLink, where %s costs more time than it saves."
        ' Pass compression="auto", which compresses only where that pays, or "none".',
        config.rules.label,
    )


def warn_of_missing_feedback(config: Config, lossy: Mapping[str, Spec]) -> None:
    if any(spec.needs_feedback for spec in lossy.values()):
        _logger.warning(
            "hvd_sparse: this run resumes under %s with no saved feedback, so the gradients that"
            " had not been sent are lost. For an exact resume, call save_feedback(folder) beside"
            " each checkpoint and load_feedback(folder) after it, on every rank.",
            config.rules.label,
        )
