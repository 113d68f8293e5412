"""What the pool knows of one target, and a request's claim on it."""

from dataclasses import dataclass

from rotator.pool.demand import Demand, Unavailable
from rotator.pool.health import Health
from rotator.pool.rotation import Rotation
from rotator.pool.state import State
from rotator.routing.provider import Provider, Target


class Upstream:
    """The running state of one target: its keys' rotation and its health. It outlives a reload."""

    def __init__(self, provider: Provider, model: str, state: State) -> None:
        self.rotation = Rotation(provider, model, state)
        self.health = Health()
        self.served: set[str] = set()  # the routes on which the model has answered


@dataclass(slots=True, eq=False)
class Candidate:
    """One target that could serve a request, and what the request would ask of a key there."""

    target: Target
    upstream: Upstream
    demand: Demand
    unavailable: Unavailable | None = None  # the pool's last answer, if that was no
