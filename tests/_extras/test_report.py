import re
from pathlib import Path

from support.faults import Positions, masked, planted
from support.harness import Wide, mlp

import pytest
import torch
from torch import nn

HOSTILE = "<script>alert(1)<\\script>&"


def test_the_page_is_self_contained_and_keeps_names_as_text(host):
    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch), loss_id=HOSTILE)
        self.optimizers().step()

    net = nn.Sequential()
    net.add_module(HOSTILE, mlp())
    module = host.module(lambda: net, overflows=[0, 3], manual=True, training_step=training_step)
    host.fit("16-mixed", module, callbacks=[host.PrecisionReport("new/report.html")])
    page = Path("new/report.html").read_text()
    assert "2 in 6 batches" in page and "ends at 256" in page and page.count("&lt;script&gt;") == 4
    assert not re.search("<script|https?:|src=|href=", page)


def test_the_shares_are_those_of_the_scaled_gradients(host):
    def loss(self, batch):
        return (self.net.weight * torch.tensor([0.0, 1e-12, 1e-9, 1.0] * 4, device=self.device)).sum()

    module = host.module(lambda: nn.Linear(16, 16, bias=False), loss=loss)
    host.fit("16-mixed", module, callbacks=[host.PrecisionReport("report.html", every_n_steps=2)])
    assert re.findall(r">([\d.]+%)<", Path("report.html").read_text()) == ["50.0%", "25.0%"]


def test_a_run_that_stops_is_reported_with_its_error(host):
    with pytest.raises(FloatingPointError):
        host.fit(
            dict(max_consecutive_skips=3, auto_float32=False),
            host.module(planted(masked)),
            callbacks=[host.PrecisionReport("report.html")],
        )
    assert "net.1.1" in Path("report.html").read_text()


def test_bad_set_ups_are_refused_before_training(host):
    with pytest.raises(ValueError, match="Add plugins"):
        host.fit(None, callbacks=[host.PrecisionReport("report.html")])
    with pytest.raises(ValueError, match="is a folder"):
        host.fit("16-mixed", callbacks=[host.PrecisionReport(".")])


def verdict(host, plugin, module, data=6, callbacks=()):
    host.fit(plugin, module, data, callbacks=[host.PrecisionReport("report.html"), *callbacks])
    return re.search(r'</h1>\s*<p class="(\w+)">(.*?)</p>', Path("report.html").read_text()).groups()


def test_the_page_opens_with_a_verdict(host):
    assert verdict(host, "16-mixed", host.module(), 23)[0] == "healthy"
    assert re.findall(r'y="168"[^>]*>(\d+)<', Path("report.html").read_text())[:5] == ["0", "5", "10", "15", "20"]
    assert "3 of 6 steps were skipped" in verdict(host, "16-mixed", host.module(overflows=[1, 2, 4]))[1]
    for weight in (1e-7, 1e-14):
        faint = host.module(training_step=lambda self, batch, _, weight=weight: self.loss(batch) * weight)
        assert "too small for float16" in verdict(host, dict(loss_scale=1024), faint)[1]
        assert verdict(host, "16-mixed", faint)[0] == "healthy"
        assert verdict(host, "bf16-mixed", faint)[0] == "healthy"


def test_the_page_shows_the_audit(each_host):
    module = each_host.module(lambda: nn.Sequential(Wide(8, 8), Positions(), nn.Linear(8, 4)))
    kind, text = verdict(each_host, "bf16-mixed", module, callbacks=[each_host.ours.PrecisionAudit()])
    assert kind == "fault" and "keep_float32=[&#x27;net.1&#x27;]" in text
    assert "gradient error" in Path("report.html").read_text()
