"""Logs the compression in effect, and warns of problems with it. Only rank 0 does so."""

import logging
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from hvd_sparse.codecs import Spec
from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.link import VARIABLE
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.sync.momentum import Momentum
from hvd_sparse.sync.options import Options

_logger = logging.getLogger("hvd_sparse")


class Announcer:
    """Logs a line that describes each new plan, and warns of likely mistakes."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.is_resuming = any(map(_has_momentum_buffers, optimizers))
        self.has_feedback = False  # error-feedback state came from a checkpoint or earlier session
        self._channel = ""  # identifies the latest plan
        self._line = ""
        self._has_warned_of_nvlink = False

    def announce(
        self, reducer: Reducer, options: Options, warmup_steps: int, momenta: Sequence[Momentum]
    ) -> None:
        plan = reducer.plan
        if plan is None or plan.channel == self._channel:
            return
        self._channel = plan.channel
        recipe = "; ".join(dict.fromkeys(map(str, momenta)))
        before, self._line = self._line, _describe(reducer, options, warmup_steps, recipe)
        if plan.transport.rank or self._line == before:
            return
        _log(self._line, is_first=not before)
        is_resuming = self.is_resuming or plan.step > 1  # the first may be a dummy step
        if is_resuming and not (self.has_feedback or before):
            _warn_of_missing_feedback(reducer.config, reducer.lossy_specs)
        if reducer.lossy_specs and plan.is_on_nvlink and not self._has_warned_of_nvlink:
            self._has_warned_of_nvlink = True
            _warn_of_nvlink(reducer.config)


def warn_of_lost_local_state(rank: int) -> None:
    if rank == 0:
        warnings.warn(
            "This feedback was saved with local_steps, and this job has none, so only its count of"
            " steps is used. For an exact resume, pass the same local_steps.",
            stacklevel=6,
        )


def _has_momentum_buffers(optimizer: Optimizer) -> bool:
    """Tells whether SGD has taken steps. It keeps no count, so only its buffers show that."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    buffers = (state.get("momentum_buffer") for state in states)
    return any(isinstance(held, Tensor) and not held.is_sparse and held.any() for held in buffers)


def _describe(reducer: Reducer, options: Options, warmup_steps: int, recipe: str) -> str:
    assert reducer.plan is not None
    config, link, ranks = reducer.config, reducer.plan.link, reducer.plan.transport.size
    methods = [
        f"{config.with_decay(spec)} on {count} tensor{'s' * (count > 1)}"
        for spec, count in Counter(reducer.lossy_specs.values()).items()
    ]
    otherwise = "nothing is compressed" if config.rules.compressor is None else config.rules
    chosen_by = f", chosen by {config.rules}" if config.autos else ""
    return (
        f"hvd_sparse on {ranks} ranks: {' and '.join(sorted(methods)) or otherwise}{chosen_by};"
        f" staleness={options.staleness}; warmup_steps={warmup_steps};"
        + f" local_steps={options.local_steps};" * (options.local_steps > 1)
        + f" a high-latency link, {VARIABLE}={link};" * (link is not None)
        + f" momentum={options.momentum}: {recipe}"
    )


def _log(line: str, *, is_first: bool) -> None:
    """Logs the line. The first is printed, unless the script has set up a log for it."""
    is_logged = _logger.isEnabledFor(logging.INFO) and _logger.hasHandlers()
    if is_first and not is_logged and _logger.level == logging.NOTSET and not _logger.disabled:
        print(line, file=sys.stderr, flush=True)
    else:
        _logger.info("%s", line)


def _warn_of_nvlink(config: Config) -> None:
    _logger.warning(
        "hvd_sparse: all ranks are on one node's NVLink, where %s costs more time than it saves."
        ' Pass compression="auto", which compresses only where that pays, or "none".',
        config.rules.label,
    )


def _warn_of_missing_feedback(config: Config, lossy: Mapping[str, Spec]) -> None:
    if any(spec.needs_feedback for spec in lossy.values()):
        _logger.warning(
            "hvd_sparse: this run resumes under %s with no saved feedback, so the gradients that"
            " had not been sent are lost. For an exact resume, call save_feedback(folder) beside"
            " each checkpoint and load_feedback(folder) after it, on every rank.",
            config.rules.label,
        )
