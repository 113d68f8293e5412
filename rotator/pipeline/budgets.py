"""What each client key may use, on the same windows as provider keys. A client over its limit does not wait."""

from fnmatch import fnmatchcase
from math import inf

from rotator.errors import BadRequestError, RateLimitError
from rotator.limits.windows import Debit, limits_of
from rotator.model.record import Record
from rotator.model.request import Request
from rotator.pool.leases import Pool
from rotator.routing.snapshot import Target
from rotator.store.base import Store


class Budgets:
    def __init__(self, pool: Pool, store: Store) -> None:
        self._pool, self._store = pool, store

    def allows(self, caller: str, *names: str) -> bool:
        client = self._pool.settings.clients.get(caller)
        return client is None or any(fnmatchcase(name, glob) for name in names for glob in client.models)

    def permitted(self, call: Request, targets: list[Target]) -> list[Target]:
        """An allowed name opens all of its targets; any other name, those that are allowed themselves."""
        caller, model = call.record.caller, call.record.model
        if call.body.get("models") and not self.allows(caller, "*"):  # OpenRouter's own list of fallbacks
            message = f"The client key '{caller}' is limited to some models, so it may not send 'models'."
            raise BadRequestError(message, status=403, code="model_not_allowed", param="models")
        if self.allows(caller, model):
            return targets
        if allowed := [target for target in targets if self.allows(caller, str(target))]:
            return allowed
        message = f"The client key '{caller}' may not use '{model}'. GET /v1/models lists what it may."
        raise BadRequestError(message, status=403, code="model_not_allowed", param="model")

    async def admit(self, caller: str, tokens: int) -> list[Debit]:
        if not (client := self._pool.settings.clients.get(caller)):
            return []
        amounts = {name: value for name in ("rpm", "tpm", "rpd", "tpd") if (value := getattr(client, name))}
        state, limits = self._pool.state, limits_of(f"client:{caller}", "", amounts, "UTC")
        for last_look in (False, False, True):
            now = state.now()
            at, full = state.windows.free_at(limits, 1, tokens, now)
            if full or last_look:
                break
            debits = state.windows.debit(limits, 1, tokens, now)
            if not debits or await self._store.confirm(debits):
                return debits
        limit = f"{full.name} limit of {full.amount}" if full else "limit"
        if at == inf:
            message = f"This request, of about {tokens} tokens, is larger than the client key's {limit}."
            raise BadRequestError(message, status=413, code="request_too_large")
        message = f"The client key '{caller}' has reached its {limit}. Try again in {at - now:.0f} s."
        raise RateLimitError(message, code="client_limit_exceeded", retry_after=max(at - now, 0.1))

    def settle(self, debits: list[Debit], record: Record, target: Target | None) -> None:
        """Charge what was really used. `target` is what served the request, if anything did."""
        state = self._pool.state
        if debits:
            state.settle(debits, record.usage.total)
        if target:
            state.journal.count(state.now(), record.caller, str(target), record.usage)
