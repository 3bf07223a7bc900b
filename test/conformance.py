"""Runs the distributed suite that ships inside torch on stock Gloo and on this backend.

Fails unless whatever passes on Gloo passes here. Arguments, if any, name the tests to run.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import unittest
from collections import Counter

# The suite decides at import which tests to skip, so both backends get Gloo's selection.
scratch = tempfile.TemporaryDirectory()
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", TEMP_DIR=scratch.name, OMP_NUM_THREADS="1")

import torch._dynamo  # noqa: E402, F401 - loaded once here instead of in every forked rank
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

# The one test that no plugin can pass: DDP logs each of them under the name "custom".
BEYOND_PLUGINS = {"test_ddp_logging_data_cpu"}

logging.disable(logging.INFO)
common_utils.SEED = 1234
for feature in ("plugin", "ddp", "subgroup"):
    suite.DistTestCases.backend_feature[feature].add("adasum")


class LikeGloo(str):
    """A backend's name that takes Gloo's branches in tests that know only the stock names."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, *arguments, **keywords):
        with open(os.devnull, "w") as quiet:
            os.dup2(quiet.fileno(), 1)
            os.dup2(quiet.fileno(), 2)
        start = dist.init_process_group

        def start_by_plain_name(backend, **rest):
            start(str(backend), **rest)
            assert dist.get_backend() == os.environ["BACKEND"]

        dist.init_process_group = start_by_plain_name
        super()._run(*arguments, **keywords)


def outcome(name, backend):
    os.environ["BACKEND"] = backend
    suite.BACKEND = LikeGloo(backend)
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    problems = [text for _, text in result.errors + result.failures]
    return ("failed", problems[0]) if problems else ("skipped" if result.skipped else "passed", "")


def main():
    counts = {"gloo": Counter(), "adasum": Counter()}
    regressions = []
    for name in sys.argv[1:] or unittest.TestLoader().getTestCaseNames(Suite):
        stock, _ = outcome(name, "gloo")
        ours, problem = outcome(name, "adasum")
        counts["gloo"][stock] += 1
        counts["adasum"][ours] += 1
        if (stock, ours) != ("skipped", "skipped"):
            print(f"{name}: gloo {stock}, adasum {ours}", flush=True)
        if stock == "passed" and ours != "passed" and name not in BEYOND_PLUGINS:
            regressions.append(name)
            print(problem, flush=True)
    for backend, count in counts.items():
        print(f"{backend}:", ", ".join(f"{count[kind]} {kind}" for kind in sorted(count)))
    if regressions:
        sys.exit(f"These pass only on Gloo: {', '.join(regressions)}")


if __name__ == "__main__":
    main()
