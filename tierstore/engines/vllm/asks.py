"""What a request asks of the cache, under "tierstore" in its `kv_transfer_params`."""

from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Strict, ValidationError, model_validator

from tierstore.client.results import Usage
from tierstore.control import MAX_BREAKPOINTS, Control
from tierstore.times import parse_seconds

_Text = Annotated[str, Field(strict=True, min_length=1, max_length=200)]
_Time = Annotated[float, Strict()] | Annotated[str, Field(strict=True, max_length=32)]
_Seconds = Annotated[_Time, AfterValidator(parse_seconds)]
_Flag = Annotated[bool, Strict()]
_Breakpoints = Annotated[list[tuple[Annotated[int, Strict()], _Time]], Field(max_length=MAX_BREAKPOINTS)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Named(_Strict):
    """With no action, it only lists."""

    create: _Text | None = None
    extend: _Text | None = None
    delete: _Text | None = None
    ttl: _Seconds | None = None

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if sum(map(bool, (self.create, self.extend, self.delete))) > 1:
            raise ValueError("give one of create, extend and delete")
        if bool(self.create or self.extend) != bool(self.ttl):
            raise ValueError("create and extend need a ttl, and nothing else takes one")
        return self


class Ask(_Strict):
    ttl: _Seconds | None = None
    breakpoints: _Breakpoints = []
    no_store: _Flag = False
    named: Named | None = None
    keep_warm: Annotated[_Time, AfterValidator(lambda time: 0 if time == 0 else parse_seconds(time))] | None = None
    prefetch: _Flag = False
    provider: _Text | None = None

    @cached_property
    def control(self) -> Control:
        return Control.of(self.ttl, self.breakpoints, self.no_store)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.provider:
            Usage().as_provider(self.provider)
        _ = self.control
        return self

    @property
    def needs_errand(self) -> bool:
        return bool(self.named or self.prefetch or self.keep_warm is not None)


_DEFAULT, _REFUSED = Ask(), Ask(no_store=True)
_CONTROLS = {"ttl", "breakpoints", "no_store", "named", "keep_warm"}


def read_ask(params: Any) -> tuple[Ask, str | None]:
    """With what is wrong with it. A bad ask stores nothing, because it may have been meant to say so."""
    if not isinstance(params, dict):
        return _DEFAULT, None
    if stray := _CONTROLS & params.keys():
        return _REFUSED, f'put {min(stray)} inside "tierstore"'
    try:
        return _DEFAULT if params.get("tierstore") is None else Ask.model_validate(params["tierstore"]), None
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            cause = f"not one of {', '.join((Named if len(first['loc']) > 1 else Ask).model_fields)}"
        where = [str(part)[:40] for part in first["loc"] if part not in ("float", "constrained-str")]
        return _REFUSED, f"{'.'.join(['tierstore', *where])}: {cause}"
