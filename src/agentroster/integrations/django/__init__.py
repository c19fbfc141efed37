"""A run for each request of a Django app, which ends as the view has."""

from agentroster.integrations.django.exceptions import PassOnExceptions
from agentroster.integrations.django.middleware import registry_middleware

__all__ = ["PassOnExceptions", "registry_middleware"]
