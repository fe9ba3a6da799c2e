"""The manual's snippets run, and its links and messages are real."""

import functools
import inspect
import re
import runpy
from pathlib import Path

from support import ROOT
from support.faults import FAULTS
from support.harness import QUIET, mse, sgd, weights
from support.pages import snippets

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import AmpPrecision, amp, optim
from precision_plugin.fp16_utils import FP16_Optimizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.filterwarnings("ignore")
def test_the_readmes_snippets_run():
    Path("readme.py").write_text("\n".join(snippets(PAGES[0])))
    names = runpy.run_path("readme.py")
    assert names["trainer"].global_step > 0 and names["plugin"].backend.startswith("native")
    assert names["loss"] < 0.1


@pytest.mark.filterwarnings("ignore")
def test_the_snippets_for_hugging_face_run():
    from support.huggingface import forget_accelerate

    forget_accelerate()
    Path("page.py").write_text("\n".join(snippets(ROOT / "docs/huggingface.md")))
    names = runpy.run_path("page.py")
    assert names["trainer"].evaluate(names["data"])["eval_loss"] < 1 and names["loss"] < 0.1


class Host(pl.LightningModule):
    """What the manual's fragments call `self` and `module`."""

    def __init__(self, inside=None):
        super().__init__()
        self.blocks, self.head = nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 1)
        self.stage, self.inside, self.automatic_optimization = 0, inside, inside is None

    def forward(self, x):
        return self.head(self.blocks(x))

    def grow(self):
        self.stage += 1

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(2, 4, 8), batch_size=None)

    def configure_optimizers(self):
        return sgd(self.parameters()) if self.automatic_optimization else [sgd(m.parameters()) for m in self.children()]

    def training_step(self, x, index):
        if self.automatic_optimization:
            return self(x).square().mean()
        names = dict(self=self, critic=self, x=x.requires_grad_(), critic_loss=self(x).mean(), penalty=self(x).mean())
        names["torch"] = torch
        names["encoder_optimizer"], names["decoder_optimizer"] = self.optimizers()
        self.manual_backward(self(x).mean())
        exec(self.inside, names)
        self.optimizers()[1].step()


def quick_trainer(**options):
    return pl.Trainer(**{**QUIET, "max_epochs": 2, **options, "devices": 1, "strategy": "auto", "accelerator": "cpu"})


def fit(module, trainer=None):
    before, trainer = weights(module), trainer or quick_trainer(plugins=[AmpPrecision()])
    trainer.fit(module)
    assert not torch.equal(weights(module)["head.weight"], before["head.weight"])
    return trainer


FRAGMENTS = {f"{page.stem} {n}": code for page in PAGES for n, code in enumerate(snippets(page, "py"), 1)}


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_each_fragment_runs_where_it_belongs(fragment):
    """In a training step, as a module's methods, or in a script, whose Trainers then train."""
    code, model, x, trainers = FRAGMENTS[fragment], Host(), torch.randn(4, 8), []
    if re.match(r"[^\n]*\bself\.", code):
        fit(Host(inside=code))
        return
    fit(Host(), quick_trainer(max_epochs=1, plugins=[AmpPrecision()])).save_checkpoint("trained-in-float16.ckpt")
    names = dict(torch=torch, AmpPrecision=AmpPrecision, module=Host(), model=model, x=x, y=x[:, :1], loss_fn=mse)
    names |= dict(Trainer=lambda **options: trainers.append(quick_trainer(**options)) or trainers[-1], checkpoint={})
    names |= dict(
        Fabric=functools.partial(Fabric, accelerator="cpu"), optimizer=sgd(model.parameters()), path="fabric.ckpt"
    )
    if "AutoModel" in code:
        transformers = pytest.importorskip("transformers")
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)).save_pretrained("tiny")
        names |= dict(AutoModelForCausalLM=transformers.AutoModelForCausalLM, name="tiny")
    exec(code, names)
    for trainer in [trainer for trainer in trainers if not trainer.global_step]:
        fit(Host(), trainer)
    if methods := {name: names[name] for name in re.findall(r"^def (\w+)\(self", code, re.M)}:
        kind = type("Reader", (Host,), methods)
        (module := kind()).grow()
        fit(module).save_checkpoint("a.ckpt")
        assert kind.load_from_checkpoint("a.ckpt").stage == ("on_load_checkpoint" in methods)
    if saved := names["checkpoint"]:
        (plugin := AmpPrecision("16-true")).load_state_dict(saved["AmpPrecision"])
        assert plugin.state_dict() == saved["AmpPrecision"]


@pytest.mark.parametrize("kind", [amp.initialize, FP16_Optimizer, *(getattr(optim, name) for name in optim.__all__)])
def test_each_docstring_names_the_arguments(kind):
    text = " ".join(inspect.getdoc(one) for one in getattr(kind, "__mro__", [kind]) if one.__module__[0] == "p")
    assert [name for name in inspect.signature(kind).parameters if not re.search(rf"\b{name}\b", text)] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(name, anchor):
        target = page.parent / name if name else page
        return anchor in anchors_of(target) if anchor else target.exists()

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`+[^`]*`+", "", page.read_text()))
    assert [link for link in links if not exists(*link)] == []
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()


def test_every_argument_is_documented():
    page = (ROOT / "docs/plugin.md").read_text()
    assert [name for name in inspect.signature(AmpPrecision).parameters if f"`{name}`" not in page] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", ["mask", "sum", "root", "input", "BCELoss"])
def test_the_troubleshooting_page_quotes_real_messages(host, fault):
    def without_figures(text):
        return re.sub(r"-?\d[\d.e+-]*", "#", " ".join(text.replace("\n>", " ").split()))

    with pytest.raises(FloatingPointError) as error:
        host.fit(dict(max_consecutive_skips=4, auto_float32=False), host.module(**FAULTS[fault][0]), accelerator="cpu")
    message = str(error.value).split("last good step. ")[1]
    assert without_figures(message) in without_figures((ROOT / "docs/troubleshooting.md").read_text())
