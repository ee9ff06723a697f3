"""What the dashboard says about connected stores, and a request that reaches them."""

import re

import httpx2
import pytest
from application import make_email_address
from harness import wait_until
from shop_helpers import wait_for_store_error

from efface.local.state import get_local_url


@pytest.fixture
def vendor(shop_stack, processor):
    with shop_stack.connect("vendor") as client:
        yield client


@pytest.fixture
def get_page(shop_stack, vendor):
    headers = {"authorization": f"Bearer {vendor.create_token('viewer').token}"}
    url = wait_until(lambda: get_local_url(shop_stack.home))
    with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
        yield lambda receipt: client.get(f"/requests/{receipt.id}").raise_for_status().text


def get_text(html):
    return " ".join(re.sub("<[^>]*>", "", html).split())


def test_the_page_names_a_store_that_is_pending_and_then_confirmed(vendor, processor, get_page):
    processor.handle_purge = lambda ids: (202, {})
    receipt = vendor.forget_subject(make_email_address(), wait="fenced")
    wait_for_store_error(vendor, receipt, "crm")
    html = get_page(receipt)
    vendor.confirm("crm", receipt.id, removed=2)
    assert "Entries may still be readable in crm." in get_text(html)
    assert "unreadable" not in html.lower()
    assert "matched nothing" not in html

    text = get_text(get_page(vendor.receipt(receipt.id, "scrubbed")))
    assert "Not scrubbed in crm: the removal was confirmed" in text
    assert "still be readable" not in text


def test_the_page_counts_entries_that_only_a_connected_store_had(vendor, processor, get_page):
    ana, ben = processor.entries = [make_email_address(), make_email_address()]
    text = get_text(get_page(vendor.forget_subject(ana, wait="scrubbed")))
    assert "Not scrubbed in crm" in text
    assert "Entries in stores, but no live record" in text
    assert "matched nothing" not in text
    assert processor.entries == [ben]


def test_the_page_says_when_no_store_had_anything(vendor, get_page):
    text = get_text(get_page(vendor.forget_subject(make_email_address(), wait="scrubbed")))
    assert "This request matched nothing" in text
    assert "Not scrubbed in" not in text


def test_the_stores_page_has_only_the_tenants_stores(shop_stack, shop):
    headers = {"authorization": f"Bearer {shop.create_token('viewer').token}"}
    url = f"{get_local_url(shop_stack.home)}/stores"
    html = httpx2.get(url, headers=headers, trust_env=False, timeout=60).raise_for_status().text
    assert sorted(re.findall(r'id="store-(\w+)"', html)) == ["uploads", "users"]
    assert "users: found by" in get_text(html)
