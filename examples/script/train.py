"""Fits a line with DistributedDataParallel. Only the two `stagewatch` calls are new."""

import argparse

import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import stagewatch


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(size, 8)
    return inputs, inputs.sum(dim=1, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)

    for step in range(1, args.steps + 1):
        inputs, targets = batch(32)
        loss = mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        stagewatch.log(step=step, loss=loss.item())

    with stagewatch.phase("eval", patience=1800), torch.no_grad():
        inputs, targets = batch(1024)
        print(f"held-out loss {mse_loss(model(inputs), targets):.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
