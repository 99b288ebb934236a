"""Compresses a model that nothing has wrapped, as Accelerate leaves it when it sees one process."""

import torch

import hvd_sparse.ddp


def train():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hvd_sparse.ddp.compress(model, optimizer)
    model(torch.ones(4)).sum().backward()
    optimizer.step()


if __name__ == "__main__":
    train()
    print("trained alone")
