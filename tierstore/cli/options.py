"""The options that commands share."""

import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tierstore.client.client import Client
    from tierstore.config import Config

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", envvar="TIERSTORE_CONFIG", help="A TOML config file.")
]


def report(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


def read_config(file: Path | None) -> "Config":
    """The settings that `tierstore serve` would start with."""
    from tierstore.config import load_config

    return load_config(file, os.environ)


def _pem(what: str, variable: str) -> Any:
    return typer.Option(metavar="FILE", help=f"{what} By default $TIERSTORE_TLS_{variable}.")


@dataclass(frozen=True)
class Target:
    """The daemon that a command is for. Each field is an option."""

    address: Annotated[str | None, typer.Option(help='"unix:PATH" or "HOST:PORT". By default the config\'s.')] = None
    config: ConfigFile = None
    token: Annotated[str | None, typer.Option(help="For TCP. $TIERSTORE_TOKEN keeps it out of `ps`.")] = None
    tls_ca: Annotated[Path | None, _pem("The authority that signed the daemon's certificate.", "CA")] = None
    tls_cert: Annotated[Path | None, _pem("A certificate for mutual TLS.", "CERT")] = None
    tls_key: Annotated[Path | None, _pem("Its private key.", "KEY")] = None

    def find(self) -> tuple[str, str | None]:
        """The address and the token. A config's token goes only to that config's own address."""
        from tierstore.address import runtime_directory

        token = self.token or os.environ.get("TIERSTORE_TOKEN")
        if self.address is not None:
            return self.address, token
        server = read_config(self.config).server
        # A socket needs no token, so `reload` gets through when the file's token is the thing that changed.
        address = next((address for address in server.listen if address.path), server.listen[0])
        if not (address.path or token) and "listen" in server.model_fields_set:
            token = server.token
            if not token and (own := runtime_directory() / "token").exists():
                token = own.read_text()
        return str(address), token

    def connect(self, timeout: float = 5) -> "Client":
        from tierstore.client.client import connect

        address, token = self.find()
        return connect(
            address, token=token, timeout=timeout, tls_ca=self.tls_ca, tls_cert=self.tls_cert, tls_key=self.tls_key
        )


def with_daemon(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of Target as options, in place of its first parameter, which gets the Target."""
    shared = inspect.signature(Target).parameters
    parameters = [*list(inspect.signature(function).parameters.values())[1:], *shared.values()]

    def command(**given: Any) -> None:
        function(Target(**{name: given.pop(name) for name in shared}), **given)

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
