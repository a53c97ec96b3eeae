"""The messages of a pipeline step."""

from collections import deque
from typing import Any

import torch

from ..comm import Axis
from ..transport.channel import Channel
from .schedule import Action, Schedule, input_of


class Routes:
    """What one rank will do, send and receive under a schedule. It is worked out once, not at every step."""

    def __init__(self, schedule: Schedule, me: int, kinds: str) -> None:
        self.me, self.home = me, schedule.placement
        rows = [[action for action in row if action.kind in kinds] for row in schedule.rows]
        self.row = rows[me]
        self.simulated = {span.action: span for row in schedule.simulate().spans for span in row}
        # For each action that needs another stage's result, the action that makes it; and the other way round.
        inputs = {action: input_of(action, len(self.home)) for row in rows for action in row}
        self.source = {user: made for user, made in inputs.items() if made and made.stage != user.stage}
        self.user = {made: user for user, made in self.source.items()}
        # A peer's messages come in the order of its row, which need not be the order in which we want them.
        self.due = [
            [a for a in row if a in self.user and self.home[self.user[a].stage] == me] for row in rows
        ]
        pairs = {(self.home[made.stage], self.home[user.stage]) for made, user in self.user.items()}
        self.pairs = sorted((src, dst) for src, dst in pairs if src != dst and me in (src, dst))


class Post:
    """Carries results to the actions that need them. Sends never wait, so a valid schedule cannot deadlock."""

    def __init__(self, axis: Axis, routes: Routes, device: torch.device) -> None:
        self.losses: dict[int, float] = {}  # each rides back with its gradients, so all ranks learn it
        self._routes, self._due = routes, [deque(actions) for actions in routes.due]
        self._channels = {pair: Channel(axis, *pair, device) for pair in routes.pairs}
        self._arrived: dict[Action, list[Any]] = {}
        self._sending: list[tuple[float, list[Any]]] = []

    def deliver(self, action: Action, tensors: list[Any]) -> None:
        routes = self._routes
        if (user := routes.user.get(action)) is None:
            return
        if (peer := routes.home[user.stage]) == routes.me:
            self._arrived[action] = [
                t if t is None else t.detach().requires_grad_(t.requires_grad) for t in tensors
            ]
        else:
            handles = self._channels[routes.me, peer].send(tensors, self.losses.get(action.microbatch))
            self._sending.append((routes.simulated[user].end, handles))

    def collect(self, action: Action) -> list[Any]:
        routes = self._routes
        self.finish(routes.simulated[action].start)
        if (source := routes.source.get(action)) is None:
            return []
        peer = routes.home[source.stage]
        while source not in self._arrived:
            coming = self._due[peer].popleft()
            self._arrived[coming], loss = self._channels[peer, routes.me].recv(more=bool(self._due[peer]))
            if loss is not None:
                self.losses[coming.microbatch] = loss
        return self._arrived.pop(source)

    def finish(self, now: float = float("inf")) -> None:
        """Free the sends that the simulation has received by `now`: to wait for those cannot hold up their receiver."""
        for received, handles in self._sending:
            if received <= now:
                for handle in handles:
                    handle.wait()
        self._sending = [entry for entry in self._sending if entry[0] > now]
