import json
from types import SimpleNamespace

from stagewatch import Client
from stagewatch.cli import admin


def test_a_list_of_several_pages_is_printed_whole(api, monkeypatch, capsys):
    for name in "abcd":
        api.http.post("/v1/tokens", json={"name": name}).raise_for_status()

    def in_pages_of_two(method, path, **query):
        return api.http.request(method, path, params=query | {"limit": 2}).json()

    client = Client("http://127.0.0.1", "unused")
    monkeypatch.setattr(client, "request", in_pages_of_two)
    monkeypatch.setattr(admin, "connect", lambda: client)
    admin.list_tokens(SimpleNamespace(invoked_subcommand=None), as_json=True)
    assert json.loads(capsys.readouterr().out) == api.http.get("/v1/tokens").json()
