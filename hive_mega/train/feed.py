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
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.plan import Planner, ReplicaPlan, StepPlan
from hive_mega.train.packing import PackedTensors, pack_samples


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

    def training_work(self, step: int) -> Work:
        ids = self.order.batch(step, self.config.train.global_batch)
        return self.work(step, ids, draw_depths(self.config, step), training=True)

    def validation_work(self, depth: int) -> Iterator[Work]:
        """The same samples and initial states at every call and depth."""
        count, batch = min(self.config.valid.samples, len(self.corpus)), self.config.train.global_batch
        for index, first in enumerate(range(0, count, batch)):
            ids = self.order.ids(first, min(batch, count - first))
            yield self.work(index, ids, np.full(len(ids), depth), training=False)

    def __getitem__(self, step: int) -> Work | UserError:
        try:
            return self.training_work(step)
        except UserError as error:  # Raised in a worker, it would arrive wrapped in a traceback.
            return error

    def work(self, step: int, ids: np.ndarray, depths: np.ndarray, training: bool) -> Work:
        plan = self.planner.plan_step(ids, self.corpus.lengths(ids), depths)
        return self.packed(step, plan, self.planner.plan_replica(plan, self.replica, training), self.corpus)

    def packed(self, step: int, plan: StepPlan, own: ReplicaPlan, samples: Corpus | list[Sample]) -> Work:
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
