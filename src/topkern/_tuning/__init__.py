"""The autotuner, its file and `warmup`. Importing it makes dispatch try a stored winner first."""

from topkern._core.operation import Operation
from topkern._tuning.keys import tuned_first

Operation.chooser = tuned_first
