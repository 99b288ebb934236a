"""What makes an exit clean. The soak uses it too."""

import re
import signal

STATUSES = {
    "normal": 0,
    "exit3": 3,
    "exception": 1,
    "SIGINT": -signal.SIGINT,
    "SIGTERM": -signal.SIGTERM,
}
LAST_LINES = {"exception": "ZeroDivisionError: the script's own", "SIGINT": "KeyboardInterrupt"}
# Horovod's log, when a signal has ended its Gloo peer first.
LOST_PEER = re.compile(r"\[.*operations\.cc:\d+\] .*background loop uncaught exception.*gloo.*\n")
RANK_PREFIX = re.compile(r"^\[rank\d+\]: ", re.M)  # torch.distributed puts it before a traceback
FRAMES = r"( .*\n|\n)+"  # Python leaves a blank line where Ctrl-C strikes at a function's entry
TRACEBACK = rf"(Traceback \(most recent call last\):\n{FRAMES}\S.*\n(\nDuring handling .*\n\n)?)+"


def assert_clean(job, ending="normal"):
    """Each rank has the script's status, prints at most its traceback, and leaves nothing."""
    for rank in job.ranks:
        assert rank.status == STATUSES[ending], str(job)
        output = LOST_PEER.sub("", rank.output) if ending == "SIGTERM" else rank.output
        output = RANK_PREFIX.sub("", output)
        if ending in LAST_LINES:
            assert re.fullmatch(TRACEBACK, output), str(job)
            assert output.splitlines()[-1] == LAST_LINES[ending], str(job)
        else:
            assert output == "", str(job)
    assert job.leftovers == [], str(job)
