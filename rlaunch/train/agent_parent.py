"""For `up`: imports a user's agent class and finds the algorithm that it inherits from."""

from rlaunch.algos.algorithms import DEFAULT, nearest_parent
from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object


def parent_of(name: str) -> str:
    try:
        maker = import_object(name)
    except ModuleNotFoundError as error:
        if not f"{name.partition(':')[0]}.".startswith(f"{error.name}."):
            raise  # something that the module imports is missing, and the traceback shows where
        raise UserError(f"agent.name: {error}. Work in the folder that holds it, or install it.") from None
    # What a function returns cannot be known without an environment to call it with.
    parent = nearest_parent(maker) if isinstance(maker, type) else DEFAULT
    if parent is None:
        raise UserError(f"agent.name: '{name}' must be a subclass of rlaunch.api.Agent.")
    return parent
