from http_helpers import assert_problem

import efface

PERIOD = {"from": "2020-01-01", "to": "2999-01-01"}


def test_a_viewer_downloads_the_documents_of_its_own_tenant(mem, make_api, other_tenant_api):
    api = make_api("viewer")
    mem.write("user:ana", "note", "tea")
    batch = mem.forget_subjects(["ana"], wait="scrubbed")
    [receipt] = batch
    for collection, id in (("erasures", receipt.id), ("batches", batch.id)):
        response = api.get(path := f"/v1/{collection}/{id}/certificate.pdf")
        assert response.headers["content-type"] == "application/pdf"
        assert efface.verify(response.content, mem.public_key())["id"] == id
        assert_problem(other_tenant_api.get(path), 404)
    response = api.get("/v1/report.csv", params=PERIOD)
    assert response.headers["transfer-encoding"] == "chunked"
    assert receipt.id in response.text
    assert len(other_tenant_api.get("/v1/report.csv", params=PERIOD).text.splitlines()) == 1
    assert api.get("/v1/report.pdf", params=PERIOD).content.startswith(b"%PDF-")


def test_a_held_request_has_no_pdf_and_an_invalid_period_no_report(mem, api):
    mem.write("user:ana", "note", "tea")
    mem.hold("ana", reason="LITIGATION")
    receipt = mem.forget_subject("ana", wait="fenced")
    assert_problem(api.get(f"/v1/erasures/{receipt.id}/certificate.pdf"), 409)
    assert_problem(api.get("/v1/report.csv", params=PERIOD | {"to": "2019-12-31"}), 422)
    assert_problem(api.get("/v1/report.pdf", params={"from": "2020-01-01"}), 422)
