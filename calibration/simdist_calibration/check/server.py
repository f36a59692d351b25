"""A synchronous parameter server, in the host memory of rank 0, which is also a worker."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, distributed, nn

SERVER = 0


class ParameterServer:
    """Every rank makes one. It lays the module's weights and gradients out flat, as one message each."""

    def __init__(self, module: nn.Module, optimize: Callable[[list[Tensor]], torch.optim.Optimizer]) -> None:
        self.group = distributed.new_group(backend="gloo")
        parameters = list(module.parameters())
        self.weights = nn.utils.parameters_to_vector(parameters).detach()
        self.gradients = torch.zeros_like(self.weights)
        sizes = [parameter.numel() for parameter in parameters]
        views = zip(
            parameters, torch.split(self.weights, sizes), torch.split(self.gradients, sizes), strict=True
        )
        for parameter, weight, gradient in views:
            parameter.data, parameter.grad = weight.view_as(parameter), gradient.view_as(parameter)
        self.host_weights, self.host_gradients = _on_host(self.weights), _on_host(self.gradients)
        if distributed.get_rank() == SERVER:
            others = range(SERVER + 1, distributed.get_world_size())
            self.inboxes = {rank: torch.empty_like(self.host_gradients) for rank in others}
            self.host_weights.grad = self.host_gradients
            self.optimizer = optimize([self.host_weights])

    def exchange(self) -> None:
        """Pushes this worker's gradients, and returns with the new weights."""
        self.host_gradients.copy_(self.gradients)  # on a CPU these are one tensor, and nothing is copied
        if distributed.get_rank() == SERVER:
            self._serve()
        else:
            distributed.send(self.host_gradients, SERVER, self.group)
            distributed.recv(self.host_weights, SERVER, self.group)
        self.weights.copy_(self.host_weights)
        self.gradients.zero_()

    def _serve(self) -> None:
        _wait([distributed.irecv(inbox, rank, self.group) for rank, inbox in self.inboxes.items()])
        for inbox in self.inboxes.values():
            self.host_gradients += inbox
        self.optimizer.step()
        _wait([distributed.isend(self.host_weights, rank, self.group) for rank in self.inboxes])


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else tensor.cpu().pin_memory()


def _wait(transfers: Iterable[distributed.Work | None]) -> None:
    for transfer in filter(None, transfers):
        transfer.wait()
