"""The name of a trace's format and the stages of a step, for its writer and its reader."""

TRACE_VARIABLE = "HVD_SPARSE_TRACE"
TRACE_FORMAT = "hvd_sparse.trace"
TRACE_VERSION = 1
LIMIT_EVENT = "size limit"  # the last event of a trace that had no room for more steps
BALANCING = "batch shares"  # the subject of the batch sampler's wait; shows that a job has one

# Every moment of a step belongs to exactly one of these.
STAGES = {
    "forward": "from the last step's end until the first gradient: data loading, the forward pass,"
    " and whatever else the script does there",
    "backward": "from the first gradient until the reduction, less our own work; with"
    " several passes a step, the later forward passes too",
    "encode": "adding the residual, compressing, and handing a bucket to the transport",
    "wait": "standing still for the network or for a slower rank: the part of the exchange that"
    " nothing hid",
    "decode": "turning what arrived into gradients",
    "script": "the script's own work between the reduction and step(), such as clipping",
    "update": "the optimizer's step",
    "overhead": "our bookkeeping: hooks, the ranks' agreement, building buckets, this trace",
}
