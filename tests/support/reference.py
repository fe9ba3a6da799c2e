"""The update rules that torch lacks, straight from their definitions."""

import torch


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.01, max_grad_norm=1.0, use_nvlamb=False, **flags):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay))
        self.limit, self.always = max_grad_norm, use_nvlamb
        self.flags = {"adam_w_mode": True, "bias_correction": True, "grad_averaging": True, **flags}

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        stepping = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(float(p.grad.square().sum()) for _, p in stepping) ** 0.5
        for group, p in stepping:
            decay, state = group["weight_decay"], self.state[p]
            g = p.grad * (self.limit / norm if self.limit and norm > self.limit else 1)
            g = g if self.flags["adam_w_mode"] else g + decay * p
            t = state["t"] = state.get("t", 0) + 1
            m = state["m"] = 0.9 * state.get("m", 0) + (0.1 if self.flags["grad_averaging"] else 1) * g
            v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
            m, v = (m / (1 - 0.9**t), v / (1 - 0.999**t)) if self.flags["bias_correction"] else (m, v)
            u = m / (v.sqrt() + 1e-6) + (decay * p if self.flags["adam_w_mode"] else 0)
            adapts = (decay or self.always) and p.norm() > 0 and u.norm() > 0
            p -= group["lr"] * (p.norm() / u.norm() if adapts else 1) * u
        return loss


class Formula(torch.optim.Optimizer):
    """`move(group, state, weight, gradient)` returns the new weight."""

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for p in [p for p in group["params"] if p.grad is not None and p.numel()]:
                p.copy_(self.move(group, self.state[p], p, -p.grad if group.get("maximize") else p.grad))
        return loss


class Lion(Formula):
    def __init__(self, params, lr, weight_decay=0.0, maximize=False):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, maximize=maximize))

    def move(self, group, state, p, g):
        direction = (0.9 * state.get("m", 0) + 0.1 * g).sign()
        state["m"] = 0.99 * state.get("m", 0) + 0.01 * g
        return p - group["lr"] * (direction + group["weight_decay"] * p)


class AdagradW(Formula):
    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay))

    def move(self, group, state, p, g):
        state["h"] = state.get("h", 0) + g * g
        return p - group["lr"] * (g / (state["h"].sqrt() + 1e-10) + group["weight_decay"] * p)


class NovoGrad(Formula):
    def __init__(self, params, lr, **options):
        flags = dict(bias_correction=True, grad_averaging=True, reg_inside_moment=False, init_zero=False)
        super().__init__(params, {"lr": lr, "weight_decay": 0.0, "norm_type": 2, **flags, **options})

    def move(self, group, state, p, g):
        t = state["t"] = state.get("t", 0) + 1
        norm = g.norm() if group["norm_type"] == 2 else g.abs().max()
        old = state.get("n", 0 if group["init_zero"] else norm)
        n = (0.999 * old**2 + 0.001 * norm**2).sqrt() if group["norm_type"] == 2 else 0.999 * old + 0.001 * norm
        first, second = (1 - 0.9**t, (1 - 0.999**t) ** 0.5) if group["bias_correction"] else (1, 1)
        divisor, decay, inside = n / second + 1e-8, group["weight_decay"] * p, group["reg_inside_moment"]
        m = 0.9 * state.get("m", 0) + (0.1 if group["grad_averaging"] else 1) * (g / divisor + decay if inside else g)
        state.update(n=n, m=m)
        return p - group["lr"] * (m / first if inside else m / first / divisor + decay)


class Larc:
    """As programs carry it: a wrapper that is no Optimizer."""

    def __init__(self, inner, trust=0.02, clip=True):
        self.inner, self.trust, self.clip = inner, trust, clip
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults
        self.zero_grad, self.state_dict, self.load_state_dict = inner.zero_grad, inner.state_dict, inner.load_state_dict

    def step(self, closure=None):
        loss = closure and closure()
        decays = [group["weight_decay"] for group in self.param_groups]
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = 0
            for p in group["params"]:
                if p.grad is not None and p.norm() > 0 and p.grad.norm() > 0:
                    a = float(self.trust * p.data.norm() / (p.grad.norm() + decay * p.data.norm() + 1e-8))
                    p.grad.add_(decay * p.data).mul_(min(a / group["lr"], 1) if self.clip else a)
        self.inner.step()
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = decay
        return loss


class Lookahead(torch.optim.Optimizer):
    """As commonly written: it never calls Optimizer.__init__, and keys its own state by parameter."""

    def __init__(self, inner):
        self.inner, self.slow, self.count = inner, {}, 0
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        self.count += 1
        params = [p for group in self.param_groups for p in group["params"]]
        for p in params:
            self.slow.setdefault(p, p.detach().clone())
        loss = self.inner.step(closure)
        for p in params if self.count % 2 == 0 else ():
            p.data.copy_(self.slow[p].lerp_(p.data, 0.5))
        return loss


class Sam(torch.optim.Optimizer):
    """Needs gradients before `step`, and calls its closure at perturbed weights."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        shifts = [0.5 * p.grad / norm for p in params]
        for p, shift in zip(params, shifts, strict=True):
            p += shift
        self.zero_grad()
        torch.enable_grad()(closure)()
        for p, shift in zip(params, shifts, strict=True):
            p -= shift + 0.1 * p.grad
