"""Tokens and webhooks, which only an admin may see."""

from stagewatch.protocol.requests import NewToken
from stagewatch.protocol.views import Page, Token
from stagewatch.protocol.webhooks import NewWebhook, Webhook

from .. import tokens
from ..notifications import outbox, targets
from .auth import IS_ADMIN, Admin, TheService
from .parameters import Cursor, Limit, page_of
from .routing import guarded_router

router = guarded_router("/v1", "admin", IS_ADMIN)


@router.post("/tokens", status_code=201)
def create_token(service: TheService, body: NewToken) -> Token:
    with service.db.write() as tx:
        return tokens.create(tx, body.name, body.role)


@router.get("/tokens")
def list_tokens(service: TheService, cursor: Cursor = None, limit: Limit = 1000) -> Page[Token]:
    with service.db.read() as tx:
        return page_of(tokens.listed(tx), cursor, limit)


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(service: TheService, token_id: str) -> None:
    with service.db.write() as tx:
        tokens.revoke(tx, token_id)


@router.post("/webhooks", status_code=201)
def create_webhook(service: TheService, caller: Admin, body: NewWebhook) -> Webhook:
    with service.db.write() as tx:
        return targets.create(tx, body, caller.name)


@router.get("/webhooks")
def list_webhooks(service: TheService) -> Page[Webhook]:
    with service.db.read() as tx:
        return Page(items=targets.listed(tx))


@router.get("/webhooks/{webhook_id}")
def get_webhook(service: TheService, webhook_id: str) -> Webhook:
    with service.db.read() as tx:
        return targets.get(tx, webhook_id)


@router.delete("/webhooks/{webhook_id}", status_code=204)
def remove_webhook(service: TheService, webhook_id: str) -> None:
    with service.db.write() as tx:
        targets.remove(tx, webhook_id)


@router.post("/webhooks/{webhook_id}/test", status_code=202)
def test_webhook(service: TheService, webhook_id: str) -> Webhook:
    with service.db.write() as tx:
        outbox.enqueue_test(tx, targets.get(tx, webhook_id).id)
        return targets.get(tx, webhook_id)
