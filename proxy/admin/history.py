"""/admin/requests and /admin/usage: the request history, and usage as JSON or CSV."""

import asyncio
import csv
import io
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from proxy.admin.queries import read_query
from proxy.api.exchange import Exchange
from rotator import BadRequestError, RotatorError
from rotator.hosting import USAGE_DAYS, Services
from rotator.operations.history import Filters, find_request, find_requests
from rotator.operations.usage import GROUPINGS, UsageReport, usage_report

MAX_ON_A_PAGE = 1000


def _epoch_seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^,\s]+", text.lower())))


_Lower = BeforeValidator(str.lower)
_Moment = Annotated[datetime, AfterValidator(_epoch_seconds)]
_Groupings = Annotated[list[Literal["day", "client", "model", "key"]], BeforeValidator(_words)]


class _RequestsQuery(BaseModel):
    """The query of /admin/requests.

    Unknown parameters are rejected. Otherwise a mistyped filter would return the whole history as if it all matched.
    """

    model_config = ConfigDict(extra="forbid")

    limit: Annotated[int, Field(ge=1, le=MAX_ON_A_PAGE)] = 50
    cursor: Annotated[int, Field(ge=1, lt=2**53)] | None = None
    q: Annotated[str, Field(max_length=200), _Lower] = ""
    id: str = ""
    client: Annotated[str, _Lower] = ""
    route: str = ""
    model: str = ""
    provider: Annotated[str, _Lower] = ""
    key: Annotated[str, _Lower] = ""
    status: Annotated[str, Field(pattern=r"^([1-5][0-9][0-9]|[1-5]xx|ok|error|trouble)$"), _Lower] = ""
    error: str = ""
    since: _Moment | None = None
    until: _Moment | None = None


class _UsageQuery(BaseModel):
    """The query of /admin/usage. Unknown parameters are ignored."""

    days: Annotated[int, Field(ge=0, le=USAGE_DAYS)] = 1
    by: _Groupings = []
    each: _Groupings = []
    format: Annotated[Literal["json", "csv"], _Lower] = "json"
    client: Annotated[str, _Lower] = ""
    model: str = ""
    key: Annotated[str, _Lower] = ""


class History:
    """Handles the history and usage routes. A reply's `complete` is false while the store is unreachable."""

    def __init__(self, services: Services) -> None:
        self._services = services

    async def requests(self, exchange: Exchange) -> web.Response:
        query = read_query(exchange, _RequestsQuery)
        filters = Filters(**{name: getattr(query, name) for name in query.model_fields_set - {"limit", "cursor"}})
        page = await find_requests(self._services, filters, query.limit, query.cursor)
        kept = {"requests": exchange.settings.history_requests, "days": exchange.settings.history_days}
        return exchange.json({"requests": page.requests, "next": page.next, "kept": kept, "complete": self._complete})

    async def request(self, exchange: Exchange) -> web.Response:
        if not exchange.tail:
            return await self.requests(exchange)
        if request := await find_request(self._services, exchange.tail):
            return exchange.json(request)
        if not self._complete:
            message = "The store is unreachable, and this process holds no such request. Try again when it is back."
            raise RotatorError(message, status=503, code="store_unavailable")
        raise BadRequestError("The history holds no request with this id.", status=404, code="no_such_request")

    async def usage(self, exchange: Exchange) -> web.Response:
        query = read_query(exchange, _UsageQuery)
        only = query.model_dump(include={"client", "model", "key"}, exclude_unset=True)
        report = await usage_report(self._services, query.days, only)
        if query.format == "json":
            return exchange.json({"complete": self._complete} | await asyncio.to_thread(_as_json, report, query))
        name = "usage.csv" if self._complete else "usage-incomplete.csv"
        exchange.headers["Content-Disposition"] = f'attachment; filename="{name}"'
        content = await asyncio.to_thread(_as_csv, report, query.by or GROUPINGS)
        return exchange.reply(content, "text/csv; charset=utf-8")

    @property
    def _complete(self) -> bool:
        return not self._services.store.is_unreachable


def _as_json(report: UsageReport, query: _UsageQuery) -> dict[str, Any]:
    answer = {"usage": report.by(*query.by) if query.by else report.served(), "total": report.total()}
    return answer | {"each": {name: report.by(name) for name in query.each}} if query.each else answer


def _as_csv(report: UsageReport, by: Sequence[str]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*by, *report.total()])
    writer.writerows(map(_cell, row.values()) for row in report.by(*by))
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """Formats a value for the CSV.

    Text that a spreadsheet would read as a formula gets a leading apostrophe. So does such text after a `;`, a tab or a
    line break, since some spreadsheets split cells there.
    """
    if isinstance(value, str):
        return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", value)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.9f}" if isinstance(value, float) else value
