"""The error responses of the clouds' HTTP APIs, which the clients of Kubernetes and Vertex AI raise."""

from __future__ import annotations

from hostler._core.errors import UnavailableError, UsageError
from hostler._core.sync.artifacts import is_transient_status


class ApiError(UsageError):
    """An API's refusal of a request. Make one with `api_error`."""

    status: int


class _TransientApiError(ApiError, UnavailableError):
    pass


def api_error(status: int, message: str) -> ApiError:
    """Return the error for an HTTP status. If the same request may work later, it is an `UnavailableError` too."""
    error = _TransientApiError(message) if is_transient_status(status) else ApiError(message)
    error.status = status
    return error
