"""The methods of `efface.Memory` that the workload uses, implemented over the HTTP API."""

from types import SimpleNamespace

import httpx2

import efface

_TIMEOUT_SECONDS = 30
_EXCEPTION_TYPES = {
    "InvalidInput": efface.InvalidInput,
    "KeyDestroyed": efface.KeyDestroyed,
    "KeyringUnavailable": efface.Unavailable,
    "MemoryExpired": efface.MemoryNotFound,
    "LeaseClosed": efface.Unavailable,
    "MemoryForgotten": efface.MemoryForgotten,
    "MemoryNotFound": efface.MemoryNotFound,
    "RequestTimeout": efface.Unavailable,
    "ServiceUnavailable": efface.Unavailable,
    "TooManyRequests": efface.Unavailable,
    "Unavailable": efface.Unavailable,
    "Unverified": efface.Unavailable,
    "WriteConflict": efface.WriteConflict,
}


class HttpMemory:
    """Methods have the library's names and exceptions. A receipt also has its `http_status`."""

    def __init__(self, url, token):
        self._client = httpx2.Client(
            base_url=f"{url}/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=_TIMEOUT_SECONDS,
            trust_env=False,
        )

    def close(self):
        self._client.close()

    def _send_request(self, method, path, **options):
        try:
            response = self._client.request(method, path, **options)
        except httpx2.TransportError as error:
            raise efface.Unavailable(f"{method} {path}: {type(error).__name__}") from None
        if response.is_error:
            is_problem = response.headers.get("content-type") == "application/problem+json"
            exception_type = _EXCEPTION_TYPES.get(is_problem and response.json()["error"])
            message = f"{method} {path} returned {response.status_code}: {response.text}"
            raise (exception_type or RuntimeError)(message)
        return response

    def _post_json(self, path, /, **body):
        response = self._send_request("POST", path, json=body)
        return response.json(
            object_hook=lambda fields: SimpleNamespace(**fields, http_status=response.status_code)
        )

    def write(self, scope, key, value, **options):
        return self._post_json("/memories", scope=scope, key=key, value=value, **options).generation

    def replicate(self, scope, key, **options):
        return self._post_json("/memories/replicate", scope=scope, key=key, **options).generation

    def delete(self, scope, key):
        return self._post_json("/memories/delete", scope=scope, key=key).deleted

    def read(self, scope, key):
        return self._post_json("/memories/read", scope=scope, key=key)

    def search(self, scope, query, **options):
        return self._post_json("/search", scope=scope, query=query, **options).hits

    def export(self, subject):
        return self._send_request("POST", "/export", json={"subject": subject}).json()

    def forget(self, scope, key, **options):
        return self._post_json("/erasures", scope=scope, key=key, **options)

    def forget_scope(self, scope, **options):
        return self._post_json("/erasures", whole_scope=scope, **options)

    def forget_subject(self, subject, **options):
        return self._post_json("/erasures", subject=subject, **options)

    def forget_subjects(self, subjects, **options):
        return self._post_json("/batches", ids=subjects, **options)

    def hold(self, subject, reason):
        return self._post_json("/holds", subject=subject, reason=reason)

    def holds(self):
        page = self._send_request("GET", "/holds", params={"limit": 200}).json()
        assert page["next"] is None, "more than limit=200 holds are active"
        return [SimpleNamespace(**hold) for hold in page["items"]]

    def release(self, subject, **options):
        return self._post_json("/holds/release", subject=subject, **options).receipt

    def link(self, subject, alias, **options):
        return self._post_json("/aliases", subject=subject, alias=alias, **options).receipt
