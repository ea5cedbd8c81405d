"""Plans steps and reads their samples, ahead of the training in worker processes."""

import os
import resource
import signal
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from hive_mega.cluster.signals import shield_worker
from hive_mega.config import Config
from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.planning.depths import draw_depths, typical_depth
from hive_mega.planning.order import Lengths
from hive_mega.planning.plan import Planner, ReplicaPlan, StepPlan
from hive_mega.train.packing import PackedTensors, pack_samples

SURVEYED_SAMPLES = 4096


class Work(NamedTuple):
    """All that one replica needs for one step."""

    step: int
    plan: StepPlan
    own: ReplicaPlan
    tensors: list[PackedTensors]


class Feed(Dataset):
    def __init__(self, corpus: Corpus, planner: Planner, replica: int, config: Config) -> None:
        self.corpus, self.planner, self.replica, self.config = corpus, planner, replica, config
        self.order = corpus.order(config.run.seed)

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """A training step's samples and their depths."""
        train = self.config.train
        progress = (step - 1) / train.steps_on(len(self.corpus))
        return self.order.batch(step, train.global_batch), draw_depths(self.config, step, progress)

    def training_work(self, step: int) -> Work:
        return self.work(step, *self.draw(step), training=True)

    def validation_work(self, depth: int, samples: int) -> Iterator[Work]:
        """The same samples and initial states at every call and depth."""
        count, batch = min(samples, len(self.corpus)), self.config.train.global_batch
        for index, first in enumerate(range(0, count, batch)):
            ids = self.order.ids(first, min(batch, count - first))
            yield self.work(index, ids, np.full(len(ids), depth), training=False)

    def survey(self) -> Lengths:
        return self.corpus.lengths(self.order.ids(0, min(len(self.corpus), SURVEYED_SAMPLES)))

    def step_efforts(self) -> np.ndarray:
        """How the time of each of the run's steps compares with the others', as the depth ramps up."""
        steps = self.config.train.steps_on(len(self.corpus))
        typical = Lengths(*(column.mean(keepdims=True) for column in self.survey()))
        return self.planner.effort.training(
            typical, typical_depth(self.config.depth, np.arange(steps) / steps)
        )

    def __getitem__(self, step: int) -> Work | UserError:
        try:
            return self.training_work(step)
        except UserError as error:  # Raised in a worker, it would arrive wrapped in a traceback.
            return error

    def work(self, step: int, ids: np.ndarray, depths: np.ndarray, training: bool) -> Work:
        plan = self.planner.plan_step(ids, self.corpus.lengths(ids), depths)
        return self._packed(step, plan, self.corpus, training)

    def made_up(self, samples: list[Sample], depths: list[int], training: bool) -> Work:
        """A step on samples that are not the corpus's."""
        sizes = [(len(each.input_ids), each.supervised.sum(), len(each.tiles)) for each in samples]
        plan = self.planner.plan_step(np.arange(len(samples)), Lengths(*np.array(sizes).T), np.array(depths))
        return self._packed(0, plan, samples, training)

    def _packed(self, step: int, plan: StepPlan, samples: Corpus | list[Sample], training: bool) -> Work:
        own = self.planner.plan_replica(plan, self.replica, training)
        image_token = self.corpus.tokenizer.special.image
        batches = ([samples[member.sample_id] for member in batch.members] for batch in own.micro_batches)
        return Work(step, plan, own, [pack_samples(each, image_token) for each in batches])


class Prefetcher:
    """Runs a feed in workers. Create it before the model: a fork would keep the optimizer's old pages."""

    def __init__(self, feed: Feed, device: torch.device) -> None:
        # Each tensor on its way from a worker takes descriptors, and a large step has more than 1024.
        _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
        self._steps, workers = range(0), min(feed.config.data.workers, len(os.sched_getaffinity(0)))
        self._loader = DataLoader(
            feed,
            batch_size=None,
            sampler=self,
            collate_fn=lambda work: work,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            persistent_workers=workers > 0,
            worker_init_fn=shield_worker,
            pin_memory=device.type == "cuda",
        )
        self._on_child_exit = signal.getsignal(signal.SIGCHLD)
        iter(self._loader)  # Starts the workers.

    def __iter__(self) -> Iterator[int]:
        return iter(self._steps)

    def stream(self, steps: range) -> Iterator[Work]:
        self._steps = steps
        for work in self._loader:
            if isinstance(work, UserError):
                raise work
            yield work

    def close(self) -> None:
        if (workers := self._loader._iterator) is not None:
            workers._shutdown_workers()  # type: ignore[attr-defined]
        if signal.getsignal(signal.SIGCHLD) != self._on_child_exit:  # A process's first loader replaces it.
            signal.signal(signal.SIGCHLD, self._on_child_exit)
            signal_handling._SIGCHLD_handler_set = False
