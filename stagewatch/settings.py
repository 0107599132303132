"""Settings from `STAGEWATCH_*` environment variables, and the files in the home folder."""

from pathlib import Path

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_PORT = 8470


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STAGEWATCH_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: Path.home() / ".stagewatch")
    url: str | None = None
    token: str | None = Field(default=None, repr=False)
    database_url: str | None = Field(default=None, repr=False)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @property
    def token_file(self) -> Path:
        """Where a server keeps the admin token that it made."""
        return self.home / "token"

    @property
    def url_file(self) -> Path:
        """Where a server leaves its address for local commands."""
        return self.home / "url"

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'stagewatch.db'}"

    def find_url(self) -> str:
        return self.url or _read(self.url_file) or f"http://127.0.0.1:{DEFAULT_PORT}"

    def find_token(self) -> str | None:
        return self.token or _read(self.token_file)


def _read(path: Path) -> str | None:
    return path.read_text().strip() if path.exists() else None
