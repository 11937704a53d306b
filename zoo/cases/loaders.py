"""Steps that wait for their data, and loaders that keep up."""

import itertools
import time
import zlib

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from zoo.case import Job, fault, lookalike
from zoo.parts.tasks import mlp, wide_mlp


class RemoteRows:
    """Each sample comes from a file server."""

    def __init__(self, rows, latency):
        self.rows, self.latency = rows, latency

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(self.latency)
        return self.rows[index]


class CompressedRows:
    """Each sample comes with a picture, which is unpacked."""

    def __init__(self, rows, size):
        self.rows = rows
        self.picture = zlib.compress(np.random.randint(16, size=size, dtype=np.uint8).tobytes())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        zlib.decompress(self.picture)
        return self.rows[index]


class Accelerator(nn.Module):
    """Takes time and no processor, as a GPU does. Its pace is therefore the same on a noisy machine."""

    def forward(self, features):
        time.sleep(0.02)
        return features


def train_on(task, rows, steps, workers):
    return task.steps(itertools.islice(DataLoader(rows, 32, shuffle=True, num_workers=workers), steps))


def chosen(workers, otherwise):
    return otherwise if workers is None else workers


@fault("39", "dataloader", on=[mlp], job=Job(short=True, gain=True))
def accelerator_waits_for_a_file_server(task, faulty, workers=None):
    task.training = wide_mlp().training
    task.model.body.append(Accelerator())
    return train_on(task, RemoteRows(task.dataset, 0.001), 150, chosen(workers, 0 if faulty else 4))


@fault("39", "dataloader", on=[wide_mlp], job=Job(gain=True))
def one_worker_for_a_file_server(task, faulty, workers=None):
    return train_on(task, RemoteRows(task.dataset, 0.001), 350, chosen(workers, 1 if faulty else 8))


@fault("39", "dataloader", on=[wide_mlp], job=Job(gain=True))
def decoding_in_the_training_process(task, faulty, workers=None):
    rows = CompressedRows(task.dataset, 100_000) if faulty else task.dataset  # The twin has decoded beforehand.
    return train_on(task, rows, 450, chosen(workers, 0))


def open_the_archive(worker):
    time.sleep(0.7)


@fault("39", "dataloader", on=[wide_mlp], job=Job())
def workers_start_anew_each_epoch(task, faulty):
    order = np.random.permutation(len(task.dataset)).reshape(-1, 32, 64)

    class Chunks:
        """Each epoch is another 32 batches."""

        epochs = iter(order)

        def __iter__(self):
            yield from next(self.epochs).tolist()

    loader = DataLoader(
        task.dataset,
        batch_sampler=Chunks(),
        num_workers=2,
        worker_init_fn=open_the_archive,
        persistent_workers=not faulty,
    )
    return task.steps(batch for _ in range(14) for batch in loader)


@lookalike("H24", on=[wide_mlp], job=Job())
def workers_keep_up(task):
    return train_on(task, CompressedRows(RemoteRows(task.dataset, 0.0001), 10_000), 900, 2)
