"""The names and roles of the built-in stores."""

EMBEDDING_CACHE = "embedding_cache"
INVERTED_INDEX = "inverted_index"
SCOPE_REPLICA = "scope_replica"
KEYRING = "keyring"

BUILT_IN_ROLES = {
    EMBEDDING_CACHE: "index",
    INVERTED_INDEX: "index",
    SCOPE_REPLICA: "replica",
    KEYRING: "keyring",
}
