"""Parses an admin route's query string."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from proxy.api.exchange import Exchange
from rotator import BadRequestError

Query = TypeVar("Query", bound=BaseModel)


def read_query(exchange: Exchange, shape: type[Query], **defaults: str) -> Query:
    """Validates the query string as `shape`, or raises BadRequestError. An empty parameter counts as absent."""
    given = {name: value.strip() for name, value in exchange.http.query.items() if value.strip()}
    try:
        return shape.model_validate(defaults | given)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])[:40]
        if name not in shape.model_fields:
            raise BadRequestError(
                f"No such parameter. There are: {', '.join(shape.model_fields)}.", param=name
            ) from None
        raise BadRequestError(f"'{name}' cannot be used. {fault['msg']}.", param=name) from None
