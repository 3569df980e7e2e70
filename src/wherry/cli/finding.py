"""Finds the model that a command names."""

from wherry.cli.client import Client, Json
from wherry.errors import NotFoundError
from wherry.system.files import as_path


def find_model(client: Client, model: str, insecure: bool = False) -> tuple[str, Json]:
    """A model's name and description. A path is imported, and an absent name is pulled."""
    if path := as_path(model):
        from wherry.cli.importing import imported

        model = imported(client, path)
    try:
        return model, client.call("POST", "/api/show", {"model": model})
    except NotFoundError:
        from wherry.cli.progress import follow

        follow(client.stream("/api/pull", {"model": model, "insecure": insecure}))
        return model, client.call("POST", "/api/show", {"model": model})
