"""Stage 1: align the projector and the cue mergers, while what is pretrained stays frozen."""

import sys

from hive_mega.cli import main

if __name__ == "__main__":
    main(["train", "--stage", "1", *sys.argv[1:]])
