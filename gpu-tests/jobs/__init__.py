"""Jobs with random weights and inputs, at full size for timing and small for checking.

Each job is a function, mostly in a module of its name. Those that the checks use are exported here.
They import their libraries late, so that a check that needs only PyTorch starts quickly.
"""

from jobs.common import DEVICE, DRY_RUN, Job, adamw, scaled
from jobs.gpt2 import gpt2
from jobs.llama import llama
from jobs.lora import LowRank
from jobs.perceptron import perceptron
from jobs.resnet import resnet

__all__ = [
    "DEVICE",
    "DRY_RUN",
    "Job",
    "LowRank",
    "adamw",
    "gpt2",
    "llama",
    "perceptron",
    "resnet",
    "scaled",
]
