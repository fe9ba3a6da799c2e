"""Compares plain programs, and whole runs, with what they give in a process in which nothing else has run."""

import itertools
import logging
import multiprocessing
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor

from support import bystanders
from support.harness import HALF_PRECISIONS

import torch

RUNS = list(itertools.product(bystanders.HOSTS, HALF_PRECISIONS))


def _pickled(work, *arguments):
    return pickle.dumps(work(*arguments))


def alone(work, *arguments):
    """This process has run nothing yet, so a child of it is a fresh one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pickle.loads(pool.submit(_pickled, work, *arguments).result())


def assert_same(found, expected, when):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{when}: {text}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch._dynamo.config.recompile_limit = 32
    # Without a GPU, a CUDA build of torch 2.11 crashes once the thread that first made fake tensors has ended.
    with torch._subclasses.FakeTensorMode():
        pass
    programs, runs = alone(bystanders.all_programs), {run: alone(bystanders.train, *run) for run in RUNS}
    for run in RUNS:

        def compare(when, run=run):
            assert_same(bystanders.all_programs(), programs, f"{when} {run}")

        def beside(compare=compare):
            bystanders.in_another_thread(lambda: compare("in a thread beside"))

        found = bystanders.train(*run, in_forward=beside, between_batches=lambda look=compare: look("during"))
        assert_same(found, runs[run], f"the run {run}")
        compare("after")
