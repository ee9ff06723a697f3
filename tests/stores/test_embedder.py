import json
import shutil
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import huggingface_hub
import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from efface_registry.errors import SetupError
from efface_stores.protocol import StoreError
from efface_stores.vector.embedder import load_embedder
from efface_stores.vector.onnx_embedder import DEFAULT_MODEL, OnnxEmbedder
from efface_workers.instances.embedding import check_model

PRIVATE = "Ana is allergic to peanuts"


@pytest.fixture(scope="module")
def model():
    return load_embedder(DEFAULT_MODEL, None)


@pytest.fixture
def model_directory(tmp_path):
    source = OnnxEmbedder(DEFAULT_MODEL)
    (tmp_path / "onnx").mkdir()
    for name in "config.json", "tokenizer.json", "onnx/model_quantized.onnx":
        shutil.copy(source._files.get_path(name), tmp_path / name)
    return tmp_path


def load_custom_embedder(monkeypatch, **overrides):
    parts = {"name": "mine", "dimension": 2, "embed": lambda texts: [[1, 2]] * len(texts)}
    module = SimpleNamespace(make=lambda: SimpleNamespace(**parts | overrides))
    monkeypatch.setitem(sys.modules, "my_embedder", module)
    return load_embedder(DEFAULT_MODEL, "my_embedder:make")


def test_the_default_model_gives_similar_texts_similar_vectors(model):
    vectors = model.embed([PRIVATE, "She cannot eat nuts", "The train leaves at six", ""])
    assert (vectors.shape, vectors.dtype) == ((4, 384), np.float32)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
    assert model.embed([]).shape == (0, 384)


def test_a_vector_depends_on_nothing_but_its_own_text(model):
    with ThreadPoolExecutor(3) as pool:
        batches = [[PRIVATE], [PRIVATE, "ok"], [PRIVATE, "a much longer text " * 9]]
        results = {vectors[0].tobytes() for vectors in pool.map(model.embed, batches)}
    assert len(results) == 1


def test_a_long_text_is_embedded_by_its_first_256_tokens(model):
    vectors = model.embed(["cat " * 200 + "dog " * n for n in (53, 54, 250_000)])
    assert vectors[0].tobytes() != vectors[1].tobytes() == vectors[2].tobytes()


def test_a_model_directory_is_named_by_its_content(model, model_directory):
    copy = load_embedder(str(model_directory), None)
    assert (copy.name, copy.dimension) == (model.name, model.dimension)
    assert np.array_equal(copy.embed([PRIVATE]), model.embed([PRIVATE]))
    (model_directory / "onnx/model_quantized.onnx").write_bytes(b"another model")
    changed = load_embedder(str(model_directory), None)
    assert changed.name != model.name
    with pytest.raises(StoreError, match="could not be loaded"):
        changed.embed([PRIVATE])


def write_model_config(
    directory, pooling=None, prompts=None, modules=("Transformer", "Pooling", "Normalize")
):
    """Write a model's Sentence Transformers files."""
    (directory / "1_Pooling").mkdir()
    files = {
        "modules.json": [
            {"path": f"{index}_{name}" * bool(index), "type": f"sentence_transformers.{name}"}
            for index, name in enumerate(modules)
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": prompts or {},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return str(directory)


def compute_token_vectors(directory, text):
    tokenizer = Tokenizer.from_file(directory / "tokenizer.json")
    tokenizer.padding = None
    ids = np.array([tokenizer.compile().encode(text).ids], np.int64)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    session = onnxruntime.InferenceSession(directory / "onnx/model_quantized.onnx")
    return session.run(None, inputs)[0][0]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda t: t[0]),
        ({"pooling_mode": "lasttoken"}, lambda t: t[-1]),
        ({"pooling_mode": ["max"]}, lambda t: np.maximum.reduce(t)),
        ({"pooling_mode_weightedmean_tokens": True}, lambda t: np.arange(1, len(t) + 1) @ t),
    ],
)
def test_declared_pooling_is_applied_and_never_mixed_with_mean(
    model, model_directory, pooling, pool
):
    embedder = load_embedder(write_model_config(model_directory, pooling), None)
    expected = pool(compute_token_vectors(model_directory, PRIVATE))
    assert np.allclose(embedder.embed([PRIVATE])[0], expected / np.linalg.norm(expected), atol=1e-5)
    with pytest.raises(SetupError, match="--re-embed"):
        check_model(embedder, model.name, model.dimension)


def test_a_model_that_declares_mean_pooling_keeps_its_name_and_vectors(model, model_directory):
    for name in "modules.json", "1_Pooling/config.json", "config_sentence_transformers.json":
        repository = "sentence-transformers/all-MiniLM-L6-v2"
        huggingface_hub.hf_hub_download(repository, name, local_dir=model_directory)
    embedder = load_embedder(str(model_directory), None)
    assert embedder.name == model.name
    assert np.array_equal(embedder.embed([PRIVATE]), model.embed([PRIVATE]))


@pytest.mark.parametrize(
    ("config", "query_prompt", "document_prompt"),
    [
        ({"prompts": {"query": "query: ", "passage": "passage: "}}, "query: ", "passage: "),
        ({"prompts": {"query": "find: ", "document": ""}}, "find: ", ""),
        ({"prompts": {"sts": "text: "}, "default_prompt_name": "sts"}, "text: ", "text: "),
    ],
)
def test_declared_prompts_are_applied(
    model, model_directory, config, query_prompt, document_prompt
):
    directory = write_model_config(model_directory, prompts=config)
    queries, documents = load_embedder(directory, None), load_embedder(directory, None, "document")
    assert np.array_equal(queries.embed([PRIVATE]), model.embed([query_prompt + PRIVATE]))
    assert np.array_equal(documents.embed([PRIVATE]), model.embed([document_prompt + PRIVATE]))
    assert queries.name == documents.name
    assert (documents.name == model.name) == (not document_prompt)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"modules": ["Transformer", "Pooling", "Dense"]}, "Dense"),
        ({"pooling": {"pooling_mode": ["cls", "mean"]}}, r"cls \+ mean"),
        ({"prompts": {"prompts": {"retrieval.query": "find: "}}}, "retrieval.query"),
        (
            {"pooling": {"include_prompt": False}, "prompts": {"prompts": {"query": "find: "}}},
            "include_prompt",
        ),
    ],
)
def test_an_unsupported_declaration_is_refused(model_directory, declaration, message):
    with pytest.raises(StoreError, match=message):
        load_embedder(write_model_config(model_directory, **declaration), None).embed([PRIVATE])


def test_external_tensors_are_downloaded_and_digested(model, model_directory, monkeypatch):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(model_directory / "onnx/model.onnx")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "tensors.bin"
    )
    onnxruntime.InferenceSession(graph := model_directory / "onnx/model_quantized.onnx", options)
    graph.unlink()
    cache = model_directory / "cache"

    def download(repository, name, revision):
        """Store a file as the hub's cache does: a blob, and a link in a snapshot."""
        if not (model_directory / name).exists():
            response = httpx2.Response(404, request=httpx2.Request("GET", "http://hub.invalid"))
            raise huggingface_hub.errors.RemoteEntryNotFoundError("missing", response=response)
        blob, link = cache / "blobs" / name.replace("/", "-"), cache / "snapshots/0" / name
        if not link.exists():
            for path in blob, link:
                path.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shutil.copy(model_directory / name, blob))
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    downloaded = load_embedder("acme/large", None)
    assert downloaded.embed([PRIVATE])[0] @ model.embed([PRIVATE])[0] > 0.99
    assert downloaded.name == load_embedder(str(model_directory), None).name
    (model_directory / "onnx/tensors.bin").write_bytes(b"other tensors")
    assert downloaded.name != load_embedder(str(model_directory), None).name


def test_a_missing_directory_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(StoreError, match=r"has no config\.json"):
        load_embedder(str(tmp_path / "absent"), None).embed([PRIVATE])


def test_the_hub_is_asked_only_for_what_is_not_cached(model, monkeypatch, tmp_path):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    expected = model.embed([PRIVATE])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    assert np.array_equal(load_embedder(DEFAULT_MODEL, None).embed([PRIVATE]), expected)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    offline = load_embedder(DEFAULT_MODEL, None)
    assert (offline.name, offline.dimension) == (model.name, 384)
    with pytest.raises(StoreError, match="to work offline"):
        offline.embed([PRIVATE])


def test_a_user_can_supply_an_embedder(monkeypatch):
    embedder = load_custom_embedder(monkeypatch)
    vectors = embedder.embed(["a", "b"])
    assert (embedder.name, vectors.dtype, vectors.tolist()) == ("mine", np.float32, [[1, 2]] * 2)


def raise_with_text(texts):
    raise ValueError(texts[0])


@pytest.mark.parametrize(
    ("embed", "message"),
    [
        (lambda _: [[1, 2, 3]], "shape"),
        (lambda _: [1, 2], "array of shape"),
        (lambda _: [[1, np.nan]], "NaN"),
        (lambda _: [[1, 1e300]], "infinity"),
        (lambda texts: [texts * 2], "ValueError"),
        (raise_with_text, "ValueError"),
    ],
)
def test_a_faulty_embedder_gives_an_error_without_the_text(monkeypatch, embed, message):
    with pytest.raises(StoreError, match=message) as raised:
        load_custom_embedder(monkeypatch, embed=embed).embed([PRIVATE])
    assert raised.value.__context__ is None
    assert PRIVATE not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("fault", [{"name": " "}, {"dimension": 0}, {"embed": None}])
def test_an_incomplete_embedder_is_refused(monkeypatch, fault):
    with pytest.raises(StoreError, match="needs a name"):
        load_custom_embedder(monkeypatch, **fault)


def test_a_factory_that_cannot_be_found_is_named():
    with pytest.raises(StoreError, match="no_such_module:make"):
        load_embedder(DEFAULT_MODEL, "no_such_module:make")


@pytest.mark.parametrize(
    ("module", "libraries"),
    [
        ("vector.embedder", []),
        ("vector.embedding_cache", ["faiss"]),
        ("keyword.inverted_index", ["whoosh"]),
    ],
)
def test_a_module_loads_only_its_own_library(module, libraries):
    code = f"""
import sys, efface_stores.{module}
print([name for name in ("faiss", "whoosh", "onnxruntime") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{libraries}\n"


def test_several_threads_give_the_same_vectors_in_the_same_order(model):
    texts = [f"{PRIVATE} {'and nuts ' * count}" for count in range(12)]
    threaded_model = load_embedder(DEFAULT_MODEL, None, thread_count=3)
    assert np.array_equal(threaded_model.embed(texts), model.embed(texts))
    with pytest.raises(StoreError, match="failed with TypeError"):
        threaded_model.embed([*texts, None, *texts])
