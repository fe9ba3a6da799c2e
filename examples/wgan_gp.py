"""A WGAN-GP on digits. The critic's loss, the penalty and the generator's loss each have their own scale.

python examples/wgan_gp.py --config configs/wgan-gp.yaml
"""

import gan_base
import torch
from torch import Tensor, nn


def network(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    ]


class WganGp(gan_base.Gan):
    def __init__(self, width: int = 64, lr: float = 2e-3, critic_steps: int = 2, penalty_weight: float = 1.0) -> None:
        super().__init__()
        self.lr, self.critic_steps, self.penalty_weight = lr, critic_steps, penalty_weight
        self.generator = nn.Sequential(*network(gan_base.NOISE, width, 64), nn.Tanh())
        self.critic = nn.Sequential(*network(64, width, 1))

    def penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        between = real.lerp(fake.float(), torch.rand(len(real), 1, device=self.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return self.penalty_weight * (slope.norm(dim=1) - 1).square().mean()

    def training_step(self, batch: list[Tensor], index: int) -> None:
        for_critic, for_generator = self.optimizers()
        real = batch[0] * 2 - 1
        fake = self.fakes(len(real)).detach()

        distance = self.critic(real).mean() - self.critic(fake).mean()
        for_critic.zero_grad()
        self.manual_backward(-distance, loss_id="critic")
        self.manual_backward(self.penalty(real, fake), loss_id="penalty")
        for_critic.step()

        if index % self.critic_steps == 0:
            with self.toggled_optimizer(for_generator):
                for_generator.zero_grad()
                self.manual_backward(-self.critic(self.fakes(len(real))).mean(), loss_id="generator")
                for_generator.step()
        self.log("distance", distance, prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(net.parameters(), self.lr, (0.5, 0.9)) for net in (self.critic, self.generator)]


if __name__ == "__main__":
    gan_base.main(WganGp)
