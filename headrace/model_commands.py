"""The commands under `headrace models`, which call a running service."""

import math
import re
from typing import Annotated
from urllib.parse import quote

import typer
from typer import Argument, Option

from headrace.console import format_table, one_line, print_result
from headrace.option_groups import with_option_groups
from headrace.remote import RemoteOptions, with_reason
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

commands = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="List, route, compare and retire models."
)

RouteName = Annotated[str, Argument(metavar="NAME", help="The name that jobs ask for.")]


@commands.command("list")
@with_option_groups
def list_models(remote: RemoteOptions) -> None:
    """Show each model's weights, workers and backlog. Some columns need an admin key.

    \b
    Example:
      headrace models list
    """
    listing = remote.client().get("/v1/models", include_closed=True)
    rows = [
        with_reason(model)
        | {
            "source": _format_shares(model["shares"]) if model["shares"] else model["source"],
            "state": "route" if model["shares"] else model["state"],
            "revision": model["revision"] and model["revision"][:12],
            "fingerprint": " ".join(model["fingerprints"]) or None,
        }
        for model in listing["data"]
    ]
    columns = ("id", "state", "source", "revision", "fingerprint", "workers", "backlog", "waiting")
    print_result(listing, format_table(rows, columns) or "No model is known", as_json=remote.json)


@commands.command()
@with_option_groups
def route(
    name: RouteName,
    remote: RemoteOptions,
    shares: Annotated[
        list[str] | None,
        Argument(metavar="MODEL=SHARE...", help="The models. The first is the baseline."),
    ] = None,
    guard: Annotated[
        bool | None,
        Option(help="Take back a canary that is clearly worse.", show_default="unchanged"),
    ] = None,
    webhook_url: Annotated[
        str | None, Option(help="A URL that gets an event when the guard acts.")
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Remove the route.")] = False,
) -> None:
    """Divide the jobs for NAME among several models. This command needs an admin key.

    \b
    Example:
      headrace models route chat chat-v1=95 chat-v2=5 --guard
    """
    if re.fullmatch(r".+=[0-9.]+%?", name) and not remove:
        raise ConfigurationError(f"The route's NAME comes before the shares, as in: chat {name}")
    if remove == bool(shares):
        raise ConfigurationError("Give either the shares, such as old=95 new=5, or --remove")
    if remove:
        removed = remote.client().delete(_path("routes", name))
        print_result(removed, f"Removed the route {name}", as_json=remote.json)
        return
    request = {"name": name, "shares": _parse_shares(shares or [])}
    stored = remote.client().post(
        "/v1/routes", request | {"guard": guard, "webhook_url": webhook_url}
    )
    print_result(stored, _describe(stored), as_json=remote.json)


@commands.command()
@with_option_groups
def compare(name: RouteName, remote: RemoteOptions) -> None:
    """Show the models behind a route side by side. This command needs an admin key.

    \b
    Example:
      headrace models compare chat
    """
    found = remote.client().get(_path("routes", name))
    rows = [version | {"share": f"{version['share']:.1%}"} for version in found["versions"]]
    rollbacks = (f"The guard took back {r['model']}. {r['reason']}" for r in found["rollbacks"])
    lines = [_describe(found), format_table(rows, list(rows[0])), *rollbacks]
    print_result(found, "\n".join(lines), as_json=remote.json)


@commands.command()
@with_option_groups
def retire(
    name: Annotated[str, Argument(help="The model.")],
    remote: RemoteOptions,
    move_to: Annotated[
        str | None, Option(metavar="MODEL", help="Move its waiting work to this model.")
    ] = None,
    cancel: Annotated[bool, Option("--cancel", help="Cancel its waiting work.")] = False,
) -> None:
    """Forget a model, once its work is done, moved or cancelled. This command needs an admin key.

    \b
    Example:
      headrace models retire chat-v1 --move-to chat-v2
    """
    wanted = {"cancel": cancel} | ({"move_to": move_to} if move_to else {})
    retired = remote.client().delete(_path("models", name), **wanted)
    text = f"{name} takes no new jobs. Its workers unload it once its work has gone."
    if pinned := retired["pinned_batches"]:
        text += f"\nWarning: pinned batches that will wait until they are unpinned: {pinned}"
    print_result(retired, text, as_json=remote.json)


def _path(resource: str, name: str) -> str:
    # A folder such as `.` may be a name, and a URL would take its dots for a relative path.
    return f"/v1/{resource}/{quote(name, safe='', errors='replace').replace('.', '%2E')}"


def _parse_shares(texts: list[str]) -> dict[str, float]:
    shares = {}
    for text in texts:
        model, _, number = text.rpartition("=")
        try:
            share = float(number.removesuffix("%"))
        except ValueError:
            share = math.nan
        if not (model and 0 < share < math.inf):
            raise ConfigurationError(
                f"A share should be MODEL=NUMBER with a positive number, not {text!r}. "
                "Leave out a model that should get no jobs"
            )
        if model in shares:
            raise ConfigurationError(f"{model} has two shares")
        shares[model] = share
    return shares


def _format_shares(shares: dict[str, float]) -> str:
    total = sum(shares.values())
    return ", ".join(f"{100 * share / total:.3g}% {model}" for model, share in shares.items())


def _describe(route: Json) -> str:
    guard = "on" if route["guard"] else "off"
    return one_line(
        f"{route['id']} goes to {_format_shares(route['shares'])}. The guard is {guard}."
    )
