"""Run by torchrun for test_scripts.py: a step of every algorithm, in one start."""

import sys

from itersynth.advantages import ALGORITHMS
from itersynth.distributed import Ranks
from itersynth.settings import resolve
from train_rdpo import RDPOFlags, train

EXTRAS = {
    "rdpo-mixed": {"agent": "react", "kl": 0.01, "turns_per_update": 40},
    "grpo": {"batch_size": 6},
    "rdpo-release": {"batch_size": 6},
    "eapo": {"agent": "iterresearch", "downsample": True},
    "gspo": {"agent": "iterresearch", "optimizer": "muon"},
}

if __name__ == "__main__":
    ranks = Ranks()
    for name in ALGORITHMS:
        given = {"algorithm": name, "steps": 1, "batch_size": 3, "eval_limit": 0, "out": f"{sys.argv[1]}/{name}"}
        train(resolve(RDPOFlags, given | EXTRAS.get(name, {}), "train_rdpo"), ranks)
    ranks.close()
