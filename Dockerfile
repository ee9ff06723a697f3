# One image for every process: `migrate`, `worker ROLE` and `serve`. See docs/how-to/deployment.md.
FROM python:3.14-slim AS build
WORKDIR /source
COPY . .
# The optional dependencies to install: by default, those of every connector.
ARG EXTRAS=chroma,lancedb,langgraph,parquet,qdrant,s3
RUN python -m venv /opt/efface \
    && /opt/efface/bin/pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.14-slim
COPY --from=build /opt/efface /opt/efface
ENV PATH=/opt/efface/bin:$PATH
ENV EFFACE_HOME=/var/lib/efface
ENV HF_HOME=/var/lib/efface/models
WORKDIR /var/lib/efface
# A new volume takes its owner and mode from the directory that it is mounted on.
# The font is for Chinese, Japanese and Korean table names in PDFs.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-wqy-microhei \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/efface --no-create-home efface \
    && install -d -o efface -g efface -m 700 . keys keyring journal stores models run \
    && install -d -o efface -g efface -m 755 metrics
USER 10001:10001
ENTRYPOINT ["efface"]
CMD ["--help"]
