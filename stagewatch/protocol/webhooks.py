"""Webhooks: how they are set up, and what they receive."""

from datetime import datetime
from typing import Literal

from pydantic import Field, HttpUrl

from .job import Message
from .requests import Body
from .views import Event, RunReport

Format = Literal["json", "slack"]
Topic = Literal[
    "hang_suspected",
    "hang_confirmed",
    "hang_recovered",
    "loss_spike",
    "checkpoint_damaged",
    "quarantine",
    "paused",
    "cancelled",
    "failed",
    "succeeded",
]
USUAL_TOPICS: list[Topic] = ["hang_confirmed", "loss_spike", "failed", "succeeded"]


class NewWebhook(Body):
    url: HttpUrl
    format: Format = "json"
    events: list[Topic] | None = Field(default=None, min_length=1, max_length=100)
    """Default: hang_confirmed, loss_spike, failed and succeeded."""


class Webhook(Message):
    id: str
    url: str
    """Without its path after it is made, since Slack's holds a secret."""
    format: Format
    events: list[Topic]
    created_by: str
    created_at: datetime
    secret: str | None = None
    """What signs its messages. It is given once, when the webhook is made."""
    pending: int = 0
    """Messages that wait to be delivered."""
    last_error: str | None = None
    """Why the oldest of them failed."""


class NotifiedRun(Message):
    id: str
    name: str
    owner: str
    url: str | None = None


class NotificationData(Message):
    message: str
    run: NotifiedRun | None = None
    event: Event | None = None
    report: RunReport | None = None


class Notification(Message):
    """The body of a `json` webhook, in the form that Standard Webhooks recommends."""

    type: Topic | Literal["test"]
    timestamp: datetime
    data: NotificationData
