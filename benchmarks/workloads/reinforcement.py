"""The updates of two reinforcement learners, on a batch of recorded transitions."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.program import Program, mlp, sized

OBSERVED, ACTIONS = 32, 6


class ActorCritic(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.actor, self.critic = (mlp(OBSERVED, width, width, last, activation=nn.Tanh) for last in (ACTIONS, 1))
        self.log_deviation = nn.Parameter(torch.zeros(ACTIONS))

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy = torch.distributions.Normal(self.actor(states), self.log_deviation.exp())
        return policy.log_prob(actions).sum(1), policy.entropy().sum(1), self.critic(states).squeeze(1)


def clipped_loss(
    agent: nn.Module, states: Tensor, actions: Tensor, before: Tensor, advantages: Tensor, returns: Tensor
) -> Tensor:
    now, entropy, values = agent(states, actions)
    ratio, advantages = (now - before).exp(), (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return 0.5 * functional.mse_loss(values, returns) - gain - 0.01 * entropy.mean()


@sized(toy=(16, 16), small=(64, 64), large=(4096, 512), gpu=(131_072, 1024))
def ppo(rows: int, width: int) -> Program:
    actions = torch.randn(rows, ACTIONS)
    before = torch.distributions.Normal(0.0, 1.0).log_prob(actions).sum(1)
    batch = [torch.randn(rows, OBSERVED), actions, before, torch.randn(rows), torch.randn(rows)]
    return Program([ActorCritic(width)], batch, [clipped_loss])


def temporal_difference(
    online: nn.Module, target: nn.Module, screens: Tensor, actions: Tensor, rewards: Tensor, following: Tensor
) -> Tensor:
    with torch.no_grad():
        wanted = rewards + 0.99 * target(following).max(1).values
    return functional.smooth_l1_loss(online(screens).gather(1, actions).squeeze(1), wanted)


@sized(toy=(4, 36, 2), small=(8, 44, 8), large=(64, 84, 32), gpu=(4096, 84, 64))
def dqn(rows: int, side: int, width: int) -> Program:
    """The network for Atari's screens. After each step, the target network moves a little towards it."""
    online = nn.Sequential(
        *(nn.Conv2d(4, width, 8, 4), nn.ReLU(), nn.Conv2d(width, 2 * width, 4, 2), nn.ReLU()),
        *(nn.Conv2d(2 * width, 2 * width, 3), nn.ReLU(), nn.Flatten()),
        *mlp(2 * width * (side // 8 - 3) ** 2, 16 * width, ACTIONS),
    )
    target = copy.deepcopy(online)

    def move_target() -> None:
        for old, new in zip(target.parameters(), online.parameters(), strict=True):
            old.data.copy_(0.995 * old.data + 0.005 * new.data)

    screens, following = torch.rand(2, rows, 4, side, side)
    batch = [screens, torch.randint(ACTIONS, (rows, 1)), torch.randn(rows), following]
    return Program([online, target], batch, [temporal_difference], after_batch=move_target)
