"""The FAISS store, and the embedding models that fill it."""
