"""Checks the installed package, and fails unless its compiled kernels work beside torch.

It needs psutil and threadpoolctl, and for the training also scikit-learn and jsonargparse[signatures].
"""

import argparse
import platform
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from threadpoolctl import threadpool_info

CPU = torch.device("cpu")


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {complaint}")


def runtimes() -> list[str]:
    """Return the files of the OpenMP runtimes that this process has loaded."""
    return sorted(pool["filepath"] for pool in threadpool_info() if pool["user_api"] == "openmp")


def check_runtime() -> None:
    of_torch = runtimes()
    from precision_plugin._kernels.choice import extension

    print(f"extension: {extension().__file__}")
    require(runtimes() == of_torch, f"torch loads {of_torch}, but with the extension there are {runtimes()}")
    print(f"OpenMP: {', '.join(of_torch)}")


def check_threads() -> None:
    """A runtime keeps the threads that it has started, so their count shows who used it, and how widely."""
    from precision_plugin._kernels.choice import extension
    from precision_plugin._kernels.cpu import Cpu

    backend, process = Cpu(extension(), "portable"), psutil.Process()
    torch.set_num_threads(1)
    values = torch.ones(2**20)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        before = process.num_threads()
        backend.measure([values], 1.0, peaks=False)
        used = process.num_threads() - before + 1
        require(used == threads, f"torch is set to {threads} threads, but the kernels ran on {used}")
        values.add_(1)
        require(process.num_threads() - before + 1 == threads, "torch does not share the kernels' threads")
    torch.set_num_threads(2)
    print("threads: the kernels obey torch.set_num_threads, and share torch's threads")


def check_kernels() -> None:
    from precision_plugin._kernels.choice import extension
    from precision_plugin._kernels.cpu import Cpu
    from precision_plugin._kernels.rules import RULES
    from precision_plugin._kernels.selfcheck import CODING, check

    for instruction_set in extension().cpu_drivers():
        backend = Cpu(extension(), instruction_set)
        for subject in (None, CODING, *RULES, *(rule.in_8_bits for rule in RULES if rule.coded_moments)):
            check(backend, subject)
        print(f"self-checks: {backend.name} passed")


def check_training() -> None:
    """Train the digit classifier in float16, and resume it with bfloat16 weights."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from digits import Classifier
    from pytorch_lightning import Trainer, seed_everything

    from precision_plugin import AmpPrecision

    seed_everything(0, verbose=False)
    quiet = dict(logger=False, enable_checkpointing=False, enable_model_summary=False, enable_progress_bar=False)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "digits.ckpt")
        for precision, epochs in (("16-mixed", 6), ("bf16-true", 8)):
            plugin, model = AmpPrecision(precision), Classifier()
            trainer = Trainer(accelerator="cpu", plugins=[plugin], max_epochs=epochs, gradient_clip_val=1.0, **quiet)
            trainer.fit(model, ckpt_path=saved if saved.exists() else None)
            trainer.save_checkpoint(saved)
            accuracy = trainer.test(model, verbose=False)[0]["accuracy"]
            outcome = f"{precision} reached an accuracy of {accuracy:.1%} on {plugin.backend}"
            require(accuracy > 0.9 and plugin.backend.startswith("native-"), outcome)
            print(f"training: {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-training", action="store_true", help="check the kernels alone")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    # The order matters: the first must see torch alone, and the second a runtime that has started no threads.
    check_runtime()
    check_threads()
    check_kernels()
    if not arguments.no_training:
        check_training()


if __name__ == "__main__":
    main()
