"""A notification as a message for a Slack incoming webhook."""

import html
from typing import Any

from stagewatch.protocol.webhooks import Notification, RunResult
from stagewatch.report.model import Report
from stagewatch.report.wording import shortened

# Slack refuses a whole message whose header or section is longer.
HEADER_LENGTH = 150
SECTION_LENGTH = 3000
SHOWN_CULPRITS = 3

HEADLINES = {
    "hang_suspected": "may have hung",
    "hang_confirmed": "hung",
    "hang_recovered": "is making progress again",
    "slowdown": "is slow",
    "loss_spike": "had a loss spike",
    "checkpoint": "saved a checkpoint",
    "checkpoint_failed": "could not save",
    "restarted": "is being restarted",
    "long_wait": "is still waiting",
    "checkpoint_damaged": "has a damaged checkpoint",
    "quarantine": "put a host in quarantine",
    "paused": "is paused",
    "cancelled": "was cancelled",
    "failed": "failed",
    "succeeded": "finished",
}


def message(notification: Notification) -> dict[str, Any]:
    """Users' text goes into `plain_text` blocks, where it can neither link nor mention."""
    run, report = notification.data.run, notification.data.report
    headline = f"{run.name} {HEADLINES[notification.type]}" if run else "Stagewatch"
    paragraphs = [notification.data.message, *(_details(report) if report else [])]
    if result := notification.data.result:
        paragraphs += _outcome(result)
    blocks = [_block("header", headline, HEADER_LENGTH)]
    blocks += [_block("section", text, SECTION_LENGTH) for text in paragraphs if text]
    if run and run.url:
        link = {"type": "mrkdwn", "text": f"<{_escaped(run.url)}|Open the run>"}
        blocks.append({"type": "section", "text": link})
    preview = shortened(f"{headline}: {notification.data.message}", SECTION_LENGTH)
    return {"text": _escaped(preview), "mrkdwn": False, "blocks": blocks}


def _details(report: Report) -> list[str]:
    places = [
        f"Rank {culprit.rank} on {culprit.host}: {culprit.location}\n{culprit.source or ''}".strip()
        for culprit in report.culprits[:SHOWN_CULPRITS]
        if culprit.location
    ]
    return [*places, report.advice]


def _outcome(result: RunResult) -> list[str]:
    losses = [f"{name} {value:.4g}" for name, value in result.metrics.items() if "loss" in name]
    place = result.export or result.checkpoint
    return [", ".join(losses), f"The model is in {place}" if place else ""]


def _block(kind: str, text: str, limit: int) -> dict[str, Any]:
    plain = {"type": "plain_text", "text": shortened(text, limit), "emoji": False}
    return {"type": kind, "text": plain}


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)
