import pytest
from application import SECRET, ApplicationServers, WebhookProcessor
from harness import QUICK_EMBEDDER, Stack

STORE_SETTINGS = """
[stores.users]
type = "postgres"
tenant = "shop"
by = "subject"
url = "{app.postgres.url}"
table = "users"
column = "email"
scrub = true

[stores.uploads]
type = "redis"
tenant = "shop"
by = "reference"
url = "{app.redis_url}"
keys = ["upload:{{id}}"]
scrub = false

[stores.crm]
type = "webhook"
tenant = "vendor"
by = "subject"
url = "{processor.url}"
secret = "{secret}"
"""


@pytest.fixture(scope="session")
def app(tmp_path_factory):
    servers = ApplicationServers(tmp_path_factory.mktemp("app"))
    yield servers
    servers.stop()


@pytest.fixture(scope="session")
def _processor():
    server = WebhookProcessor()
    yield server
    server.stop()


@pytest.fixture
def processor(_processor):
    _processor.reset()
    return _processor


@pytest.fixture(scope="module")
def shop_stack(tmp_path_factory, app, _processor):
    """A stack with connected stores. Its tests leave no request open."""
    app.run_sql("DROP TABLE IF EXISTS users, orders")
    app.run_sql("CREATE TABLE users (id serial PRIMARY KEY, email text)")
    app.run_sql("CREATE TABLE orders (buyer integer CONSTRAINT orders_buyer REFERENCES users)")
    stores = STORE_SETTINGS.format(app=app, processor=_processor, secret=SECRET)
    stack = Stack(tmp_path_factory.mktemp("shop"), QUICK_EMBEDDER + stores).start()
    yield stack
    stack.stop()


@pytest.fixture
def shop(shop_stack):
    with shop_stack.connect("shop") as memory:
        yield memory
