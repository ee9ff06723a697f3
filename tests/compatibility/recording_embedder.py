"""The word embedder, with a log of the texts that it embeds."""

from pathlib import Path

from word_embedder import WordEmbedder

LOG_NAME = "embedded-texts.log"


class RecordingEmbedder(WordEmbedder):
    """Appends each text to `LOG_NAME` in the working directory, which for a worker is the home."""

    def embed(self, texts):
        with Path(LOG_NAME).open("a", encoding="utf-8") as log:
            log.writelines(f"{text}\n" for text in texts)
        return super().embed(texts)
