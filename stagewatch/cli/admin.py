"""`stagewatch workers`, `tokens` and `webhooks`."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer

from . import display
from .options import AsJson, connect

workers = typer.Typer(help="List and drain workers.", invoke_without_command=True)
tokens = typer.Typer(help="Make, list and revoke tokens.", invoke_without_command=True)
webhooks = typer.Typer(help="Send hang reports and other events.", invoke_without_command=True)


def _call(method: str, *path: str, body: object = None, **query: object) -> Any:
    with connect() as client:
        route = "/".join(["/v1", *(quote(part, safe="") for part in path)])
        return client.request(method, route, body, **query)


def _list(context: typer.Context, what: str, columns: list[str], as_json: bool) -> None:
    """What a group does with no subcommand, or with `list`."""
    if context.invoked_subcommand is not None:
        return
    with connect() as client:
        items = [item for page in client._pages(f"/v1/{what}") for item in page["items"]]
    if as_json:
        print(json.dumps({"items": items, "next": None}, indent=2))
    elif items:
        rows = ([_cell(item, column) for column in columns] for item in items)
        headings = [column.replace("_", " ").upper() for column in columns]
        display.terminal().print(display.table(headings, rows))
    else:
        print(f"There are no {what}.")


def _cell(item: dict[str, Any], column: str) -> object:
    value = item[column]
    if isinstance(value, list):
        return ", ".join(value) or None
    return display.state(value) if column == "state" else value


@workers.callback()
@workers.command("list")
def list_workers(context: typer.Context, as_json: AsJson = False) -> None:
    """List workers."""
    columns = ["name", "state", "host", "slots", "free_slots", "runs", "reason"]
    _list(context, "workers", columns, as_json)


@workers.command()
def drain(
    name: str,
    requeue: Annotated[
        bool, typer.Option("--requeue", help="Also save and requeue the runs that it has.")
    ] = False,
) -> None:
    """Give a worker no new runs."""
    _call("POST", "workers", name, "drain", requeue=requeue)
    print(f"{name} takes no new runs.")


@workers.command()
def undrain(name: str) -> None:
    """Let a drained worker take runs again."""
    _call("POST", "workers", name, "undrain")
    print(f"{name} takes runs again.")


@workers.command()
def down(name: str) -> None:
    """Say that a silent worker's machine is down, so that its runs go on elsewhere at once."""
    _call("POST", "workers", name, "down")
    print(f"No run waits for {name} any longer.")


@workers.command()
def release(host: str) -> None:
    """Lift a host's quarantine."""
    _call("DELETE", "quarantines", host)
    print(f"{host} is out of quarantine.")


@tokens.callback()
@tokens.command("list")
def list_tokens(context: typer.Context, as_json: AsJson = False) -> None:
    """List tokens."""
    columns = ["id", "name", "role", "team", "max_priority", "max_slots", "created_at"]
    _list(context, "tokens", columns, as_json)


@tokens.command()
def create(
    name: Annotated[str, typer.Argument(help="Whose it is. Tokens of one name own the same runs.")],
    role: Annotated[str, typer.Option(help="admin, user, viewer or worker.")] = "user",
    team: Annotated[str | None, typer.Option(help="Its members control each other's runs.")] = None,
    max_priority: Annotated[int | None, typer.Option(help="This owner's highest priority.")] = None,
    max_slots: Annotated[
        int | None, typer.Option(help="The most slots that this owner's runs hold at once.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    limits = {"max_priority": max_priority, "max_slots": max_slots}
    made = _call("POST", "tokens", body={"name": name, "role": role, "team": team, **limits})
    print(json.dumps(made, indent=2) if as_json else made["token"])


@tokens.command()
def revoke(id: str) -> None:
    """Revoke a token, and the dashboard log-ins made with it."""
    _call("DELETE", "tokens", id)
    print(f"Revoked {id}.")


@tokens.command()
def link() -> None:
    """Print a link that logs a browser in to the dashboard once, as you."""
    with connect() as client:
        print(client.login_link())


@webhooks.callback()
@webhooks.command("list")
def list_webhooks(context: typer.Context, as_json: AsJson = False) -> None:
    """List webhooks."""
    columns = ["id", "url", "format", "scope", "events", "pending", "last_error"]
    _list(context, "webhooks", columns, as_json)


@webhooks.command()
def add(
    url: str,
    slack: Annotated[bool, typer.Option("--slack", help="Send Slack's message format.")] = False,
    event: Annotated[
        list[str] | None, typer.Option(help="Only this kind of event; may repeat.")
    ] = None,
    scope: Annotated[
        str | None,
        typer.Option(help="Whose runs: own, team or all. Default: own, or an admin's all."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a webhook, and print the secret that signs its messages."""
    body = {"url": url, "format": "slack" if slack else "json", "events": event, "scope": scope}
    added = _call("POST", "webhooks", body=body)
    said = f"Added {added['id']}. Its secret, which is not shown again: {added['secret']}"
    print(json.dumps(added, indent=2) if as_json else said)


@webhooks.command("test")
def send_test(id: str) -> None:
    """Send a test message."""
    _call("POST", "webhooks", id, "test")
    print("A test message is on its way; `stagewatch webhooks` shows any error.")


@webhooks.command()
def remove(id: str) -> None:
    """Remove a webhook, with its undelivered messages."""
    _call("DELETE", "webhooks", id)
    print(f"Removed {id}.")
