"""The package's extras, and the commands that install them."""

_EXTRAS_BY_MODULE = {
    "boto3": "s3",
    "botocore": "s3",
    "chromadb": "chroma",
    "lancedb": "lancedb",
    "langgraph": "langgraph",
    "pyarrow": "parquet",
    "qdrant_client": "qdrant",
}


def get_install_command(extra: str) -> str:
    return f"pip install 'PATH/TO/CLONE[{extra}]'"


def find_missing_extra(error: BaseException, store_type: str) -> str | None:
    """Return the extra that installs the module that `error` reports missing, or None."""
    if not isinstance(error, ModuleNotFoundError):
        return None
    extra = _EXTRAS_BY_MODULE.get((error.name or "").partition(".")[0])
    # LanceDB depends on pyarrow, so its own extra installs both.
    return "lancedb" if extra and store_type == "lancedb" else extra
