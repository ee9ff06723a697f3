import uuid
from contextlib import ExitStack

import pytest
from http_helpers import ApiClient, get_listener_url


@pytest.fixture
def make_api(stack, mem):
    """Yield a factory of API clients with a token for `role` in the tenant of `memory`."""
    with ExitStack() as exit_stack:

        def create_client(role, memory=mem):
            return exit_stack.enter_context(
                ApiClient(get_listener_url(stack), role and memory.create_token(role))
            )

        yield create_client


@pytest.fixture
def api(make_api):
    return make_api("admin")


@pytest.fixture
def other_tenant_api(make_api, mem):
    """An admin of another tenant."""
    return make_api("admin", mem.for_tenant(f"other-{uuid.uuid4().hex[:8]}", new_tenant=True))


@pytest.fixture(scope="session")
def schema(stack):
    with (
        stack.connect("schema") as mem,
        ApiClient(get_listener_url(stack), mem.create_token("viewer")) as api,
    ):
        return api.request_json("/openapi.json")
