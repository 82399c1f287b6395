"""Checks that a stack is the one its adapter was written for, before anything is rebound."""

import dataclasses
import functools
import importlib.metadata
import inspect
import logging
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

ANY_VERSION = "JMOE_ANY_STACK_VERSION"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """A package with no registry of MoE backends, and the functions of it that jmoe relies on.

    Attributes:
        package: Its name for pip.
        version: The one that the adapter is tested with.
        seams: The parameters of each `module:function`, in order.
    """

    package: str
    version: str
    seams: Mapping[str, str]

    def check_version(self) -> None:
        """Raises unless the tested version is installed. It does not import the stack."""
        try:
            found = importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            raise ValueError(
                f"{self.package} is not installed; jmoe is tested with {self._requirement}"
            ) from None
        if found.partition("+")[0] != self.version and os.environ.get(ANY_VERSION) != "1":
            raise ValueError(
                f"{self.package} is at version {found}, and jmoe is tested with "
                f"{self._requirement}. Install that, or set {ANY_VERSION}=1 to try this one"
            )

    def check(self) -> None:
        """Also imports the stack, and raises unless every seam has its parameters."""
        self.check_version()
        for seam, expected in self.seams.items():
            try:
                parameters = inspect.signature(pkgutil.resolve_name(seam)).parameters
                found = f"takes ({', '.join(parameters)})"
            except AttributeError:
                found = "is missing"
            except ModuleNotFoundError as error:
                if not f"{seam.partition(':')[0]}.".startswith(f"{error.name}."):
                    raise  # One of the stack's own dependencies.
                found = "is missing"
            if found != f"takes ({expected})":
                raise ValueError(
                    f"{seam} {found}; jmoe needs it to take ({expected}), as in {self._requirement}"
                )

    @property
    def _requirement(self) -> str:
        return f"{self.package}=={self.version}"


def wrap(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Replaces a function or method with `function(original, ...)`, or replaces an earlier one."""
    original = getattr(owner, name)
    original = getattr(original, "without_jmoe", original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    wrapper.without_jmoe = original  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


@functools.cache
def log_once(logger: logging.Logger, level: int, message: str) -> None:
    """A seam is traced for each layer and each batch size, with the same selection."""
    logger.log(level, "%s", message)
