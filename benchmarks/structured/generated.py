"""The 200 generated schemas: 100 that pydantic makes here, and 100 that zod made in `zod/`."""

import datetime
import ipaddress
import json
import random
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import openai
import pydantic
from pydantic import Field, StringConstraints

from benchmarks.structured import schemas
from benchmarks.workload import Body

# Each field is a type, or a type and a default.
FIELDS: dict[str, Any] = {
    "name": Annotated[str, Field(min_length=1, max_length=30)],
    "note": (str | None, None),
    "age": Annotated[int, Field(ge=0, le=120)],
    "serial": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "dozens": Annotated[int, Field(gt=0, multiple_of=12)],
    "score": Annotated[float, Field(gt=0, lt=1)],
    "step": Annotated[float, Field(ge=0, le=10, multiple_of=0.05)],
    "price": Decimal,
    "total": Annotated[Decimal, Field(max_digits=6, decimal_places=2, ge=0)],
    "paid": (bool, False),
    "mood": schemas.Mood,
    "level": Literal[1, 2, "high", None],
    "value": int | bool | str,
    "pet": Annotated[schemas.Cat | schemas.Dog, Field(discriminator="kind")],
    "pets": list[Annotated[schemas.Cat | schemas.Dog, Field(discriminator="kind")]],
    "contact": schemas.Person | schemas.Address | None,
    "address": Annotated[schemas.Address, Field(description="Where the person lives.")],
    "invoice": schemas.Invoice,
    "outline": schemas.Topic,
    "tags": Annotated[list[str], Field(min_length=1, max_length=4)],
    "moods": set[schemas.Mood],
    "numbers": Annotated[frozenset[int], Field(max_length=3)],
    "size": tuple[float, float],
    "row": tuple[str, int, bool | None],
    "stock": dict[str, int],
    "votes": dict[schemas.Mood, int],
    "limits": dict[Literal["cpu", "memory"], float],
    "headers": dict[Annotated[str, StringConstraints(pattern="^x-[a-z]+$")], str],
    "owners": dict[UUID, schemas.Person],
    "codes": Annotated[dict[Annotated[str, Field(max_length=3)], int], Field(min_length=1)],
    "data": pydantic.JsonValue,
    "extra": dict[str, Any],
    "birthday": datetime.date,
    "created": datetime.datetime,
    "opens": datetime.time,
    "lasts": datetime.timedelta,
    "id": pydantic.UUID4,
    "website": pydantic.HttpUrl,
    "database": pydantic.PostgresDsn,
    "file": Path,
    "host": ipaddress.IPv4Address | ipaddress.IPv6Address,
    "network": pydantic.IPvAnyNetwork,
    "secret": pydantic.SecretStr,
    "blob": pydantic.Base64Bytes,
    "quota": pydantic.ByteSize,
    "phone": Annotated[str, Field(pattern=r"^\+?\d{3}[- ]\d{4,8}$")],
    "city": Annotated[str, Field(pattern=r"^\p{Lu}[\p{L} '-]{1,30}$")],
}


def pydantic_schemas() -> list[Body]:
    """Return schemas of seeded models. Every fourth is made strict, as OpenAI's client does it."""
    draws, made = random.Random(0), []
    for number in range(100):
        fields = dict(draws.sample(sorted(FIELDS.items()), draws.randint(2, 5)))
        if draws.random() < 1 / 8:
            fields["next"] = ("Answer | None", None)
        extra = draws.choice(["ignore", "ignore", "ignore", "forbid", "allow"])
        config: Any = {"extra": extra}
        model = pydantic.create_model("Answer", __config__=config, **fields)
        strict = number % 4 == 3 and openai.pydantic_function_tool(model)["function"]["parameters"]
        made.append(strict or model.model_json_schema())
    return made


def generated_schemas() -> list[Body]:
    lines = (Path(__file__).parent / "zod" / "schemas.jsonl").read_text("utf-8").splitlines()
    return pydantic_schemas() + [json.loads(line) for line in lines]
