"""The agent's calls to the service."""

import logging
import time

import httpx
from pydantic import BaseModel, ValidationError

from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import Problem
from stagewatch.protocol.worker import (
    Captured,
    Delivery,
    Heartbeat,
    Orders,
    Receipt,
    Record,
    Registered,
    Registration,
)
from stagewatch.settings import Settings

from .network import is_loopback

log = logging.getLogger(__name__)

TIMEOUT = httpx.Timeout(30, connect=5)
WORTH_RETRYING = {httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS}


class Away(Exception):
    """The service did not answer, or failed. The same call may work later."""


class Refused(StagewatchError):
    """The service understood the call, and will not have it."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Link:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker_path = ""
        self._away = False
        # Clusters often set http_proxy, and a proxy's loopback is not this machine's.
        self._http = httpx.Client(timeout=TIMEOUT, trust_env=not is_loopback(self.url.host))

    @property
    def url(self) -> httpx.URL:
        """Looked up anew each time, as a local server leaves its address only when it starts."""
        text = self._settings.find_url()
        try:
            url = httpx.URL(text.rstrip("/"))
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise StagewatchError(f"STAGEWATCH_URL is {text!r}; give it as http://HOST:PORT")
        return url

    @property
    def token(self) -> str:
        return (self._settings.find_token() or "").strip()

    def register(self, registration: Registration) -> None:
        answer = self._post("/v1/workers", registration)
        self._worker_path = f"/v1/workers/{Registered.model_validate_json(answer).id}"

    def beat(self, heartbeat: Heartbeat) -> Orders:
        return Orders.model_validate_json(self._post(f"{self._worker_path}/heartbeat", heartbeat))

    def deliver(self, attempt_id: str, first: int, records: list[Record]) -> int:
        """Returns the number of the first record that the service does not have."""
        delivery = Delivery(attempt_id=attempt_id, first=first, records=records, clock=time.time())
        answer = self._post(f"{self._worker_path}/records", delivery)
        return Receipt.model_validate_json(answer).next

    def send_evidence(self, captured: Captured) -> None:
        self._post(f"{self._worker_path}/evidence", captured)

    def fetch_code(self, sha256: str) -> bytes:
        return self._call("GET", f"/v1/code/{sha256}")

    def _post(self, path: str, message: BaseModel) -> bytes:
        return self._call("POST", path, message.model_dump_json())

    def _call(self, method: str, path: str, body: str | None = None) -> bytes:
        headers = {b"Content-Type": b"application/json"}
        if token := self.token:
            headers[b"Authorization"] = f"Bearer {token}".encode()
        try:
            response = self._http.request(
                method, f"{self.url}{path}", content=body, headers=headers
            )
        except httpx.HTTPError as error:
            raise self._went_away(type(error).__name__) from error
        if response.is_server_error or response.status_code in WORTH_RETRYING:
            raise self._went_away(f"status {response.status_code}")
        if not response.is_success:
            raise self._refusal(response)
        if self._away:
            self._away = False
            log.info("The server at %s answers", self.url)
        return response.content

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            detail = Problem.model_validate_json(response.content).detail
        except ValidationError:
            # A proxy's own error page says nothing of what the service wants.
            if self._worker_path and response.status_code != httpx.codes.REQUEST_ENTITY_TOO_LARGE:
                return self._went_away(f"status {response.status_code} from another program")
            detail = f"status {response.status_code}, which is not a Stagewatch server's answer"
        return Refused(response.status_code, detail)

    def _went_away(self, cause: str) -> Away:
        if not self._away:
            self._away = True
            log.warning("Waiting for the server at %s (%s)", self.url, cause)
        return Away(cause)
