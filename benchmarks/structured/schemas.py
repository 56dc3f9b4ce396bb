"""The twenty pydantic models (`SCHEMAS`) that the structured output benchmark uses as schemas.

Each model's docstring is the prompt that is sent with its schema.
"""

import datetime
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, Field


class Mood(Enum):
    GOOD, MIXED, BAD = "good", "mixed", "bad"


class Review(BaseModel):
    """Judge this review: The kettle boils fast, but its lid broke in a week."""

    mood: Mood
    stars: int = Field(ge=1, le=5)


class Person(BaseModel):
    """Extract the person: Ada Brook, 36, works as a miller."""

    name: str
    age: int
    job: str | None = None


class Address(BaseModel):
    """Extract the address: 12 Mill Lane, Leeds, 40215."""

    street: str
    city: str
    postcode: str = Field(pattern="^[0-9]{5}$")


class Customer(BaseModel):
    """Extract the customer: Tom Weir, 52, of 3 Dock Road, Hull, 11873."""

    person: Person
    address: Address


class Item(BaseModel):
    """Extract the item: three bags of flour at 2.50 each."""

    product: str
    quantity: int = Field(gt=0)
    price: float


class Invoice(BaseModel):
    """Extract the invoice: number 77, unpaid, for two loaves at 3.00 and one cake at 9.50."""

    number: int
    items: list[Item]
    paid: bool


class Meeting(BaseModel):
    """Extract the meeting: Ann and Bob review the budget on 3 May 2024."""

    title: str
    date: datetime.date
    guests: list[str]


class Ticket(BaseModel):
    """Triage this ticket: I was charged twice and nobody answers."""

    team: Literal["billing", "shipping", "technical"]
    urgent: bool
    note: str | None = None


class Keywords(BaseModel):
    """Give keywords for: Water turns the wheel that grinds the grain."""

    keywords: list[str] = Field(min_length=2, max_length=5)


class Place(BaseModel):
    """Give the coordinates of Paris."""

    latitude: float = Field(ge=-90, le=90)
    longitude: float = Field(ge=-180, le=180)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    breed: str


class Owner(BaseModel):
    """Extract the owner: Mia has a beagle."""

    name: str
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Topic(BaseModel):
    """Outline the topic Rivers, with two parts."""

    title: str
    parts: list["Topic"] = []


class Stock(BaseModel):
    """Count the fruit: 4 apples, 7 pears and 1 plum."""

    counts: dict[str, int]


class Pair(BaseModel):
    """Extract the size: the room is 4 by 6 metres."""

    size: tuple[int, int]
    unit: Literal["m", "ft"]


class Entity(BaseModel):
    text: str
    label: Literal["person", "place", "company"]


class Entities(BaseModel):
    """List the entities: Lena left Acme and moved to Oslo."""

    entities: list[Entity]


class Arithmetic(BaseModel):
    """What is 17 plus 25?"""

    reason: str = Field(max_length=120)
    result: int


class Translation(BaseModel):
    """Translate into French: Good morning."""

    language: Literal["fr", "de", "es"]
    text: str


class LogLine(BaseModel):
    """Parse this log line: 2024-05-03T10:15:00Z ERROR disk full."""

    time: datetime.datetime
    level: Literal["INFO", "WARNING", "ERROR"]
    message: str


class Record(BaseModel):
    """Make a record for a new user who is not yet verified."""

    id: UUID
    verified: bool = False
    score: float | None = Field(None, ge=0, le=1)


class Setting(BaseModel):
    """Extract the setting: set the timeout to 30."""

    key: str = Field(min_length=1, max_length=30)
    value: int | bool | str


SCHEMAS: list[type[BaseModel]] = [
    *(Review, Person, Address, Customer, Item, Invoice, Meeting, Ticket, Keywords, Place),
    *(Owner, Topic, Stock, Pair, Entities, Arithmetic, Translation, LogLine, Record, Setting),
]
