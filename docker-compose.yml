# Efface on one host. It needs three passwords in .env: see docs/how-to/deployment.md.
name: efface

x-container: &container
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    core: 0 # A core dump would hold personal data that no forget reaches.
  logging:
    driver: local # It rotates.

x-health: &health
  interval: 30s
  timeout: 15s
  start_period: 10m # Crash recovery and reconciling can be slow.
  start_interval: 2s

x-efface: &efface
  <<: *container
  build: .
  read_only: true
  tmpfs:
    - /tmp
    - /var/lib/efface/run:uid=10001,gid=10001
  env_file:
    - path: efface.env # Any other EFFACE_* settings.
      required: false
  environment:
    EFFACE_DATABASE_URL: postgresql://efface@postgres:5432/efface
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    EFFACE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    EFFACE_SEARCH_LISTEN: 0.0.0.0:7000
    EFFACE_SEARCH_URL: http://search:7000
    EFFACE_SERVICE_URL: http://127.0.0.1:${SERVICE_PORT:-8000}
  volumes:
    - keys:/var/lib/efface/keys:ro
    - keyring:/var/lib/efface/keyring:ro
    - journal:/var/lib/efface/journal
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-store-worker: &store-worker
  <<: *efface
  volumes:
    - keys:/var/lib/efface/keys:ro
    - keyring:/var/lib/efface/keyring:ro
    - journal:/var/lib/efface/journal
    - stores:/var/lib/efface/stores
    - models:/var/lib/efface/models

services:
  postgres:
    <<: *container
    image: postgres:18
    user: postgres
    shm_size: 256mb
    stop_grace_period: 1m
    environment:
      POSTGRES_USER: efface
      POSTGRES_DB: efface
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --locale=C --auth-host=scram-sha-256
    command:
      - postgres
      - --listen_addresses=0.0.0.0
      - --port=5432
      - --timezone=UTC
      - --log_timezone=UTC
      - --shared_buffers=512MB
      - --max_connections=200
      - --max_locks_per_transaction=256
      - --jit=off
      # Old WAL is deleted rather than reused: that of earlier releases holds plaintext.
      - --wal_recycle=off
      - --wal_init_zero=off
      # Errors can quote values, so they stay out of the log.
      - --log_min_messages=log
      - --log_error_verbosity=terse
      - --log_min_error_statement=panic
      - --log_parameter_max_length=0
      - --log_parameter_max_length_on_error=0
      - --log_checkpoints=off
      - --log_autovacuum_min_duration=-1
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      <<: *health
      # By TCP, which is closed while the image is still creating the database.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=efface]

  redis:
    <<: *container
    image: redis:8
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    # No volume: messages only wake the workers, and the relay repeats any that is lost.
    command: [
      redis-server, --bind, 0.0.0.0, --port, "6379",
      --requirepass, "${REDIS_PASSWORD:?set it in .env}",
      --save, "", --appendonly, "no", --maxmemory-policy, noeviction,
    ]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]

  migrate:
    <<: *efface
    command: [migrate]
    restart: "no"
    volumes:
      - keys:/var/lib/efface/keys # It makes them, for a new database only.
      - keyring:/var/lib/efface/keyring # The same.
      - journal:/var/lib/efface/journal
      - models:/var/lib/efface/models
    depends_on:
      postgres:
        condition: service_healthy

  embedding_cache:
    <<: *store-worker
    command: [worker, embedding_cache]
    healthcheck:
      <<: *health
      test: [CMD, efface, probe, embedding_cache]

  inverted_index:
    <<: *store-worker
    command: [worker, inverted_index]
    healthcheck:
      <<: *health
      test: [CMD, efface, probe, inverted_index]

  scope_replica:
    <<: *store-worker
    command: [worker, scope_replica]
    healthcheck:
      <<: *health
      test: [CMD, efface, probe, scope_replica]

  # It destroys record keys. The other services mount its volume read-only. To back it up, with
  # DIR on another disk and owned by uid 10001:
  #   docker compose run --rm --no-deps -v DIR:/backup keyring keyring backup /backup
  keyring:
    <<: *efface
    command: [worker, keyring]
    volumes:
      - keys:/var/lib/efface/keys:ro
      - keyring:/var/lib/efface/keyring
      - journal:/var/lib/efface/journal
      - stores:/var/lib/efface/stores # It records there that it is retired.
    healthcheck:
      <<: *health
      test: [CMD, efface, probe, keyring]

  # The relay, expiry, audits and the deletion of the primary's rows.
  scheduler:
    <<: *efface
    command: [worker, scheduler]
    healthcheck:
      <<: *health
      test: [CMD, efface, probe, scheduler]

  # It is also the key service, for processes that do not mount the keyring.
  search:
    <<: *efface
    command: [worker, search]
    volumes:
      - keys:/var/lib/efface/keys:ro
      - keyring:/var/lib/efface/keyring:ro
      - stores:/var/lib/efface/stores:ro
      - models:/var/lib/efface/models
    healthcheck:
      <<: *health
      test: [CMD, efface, probe, search]

  service:
    <<: *efface
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    volumes:
      - keys:/var/lib/efface/keys:ro
      - keyring:/var/lib/efface/keyring:ro
      - journal:/var/lib/efface/journal
      - models:/var/lib/efface/models # `efface doctor` reads the model.
    ports:
      - 127.0.0.1:${SERVICE_PORT:-8000}:8000
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/readyz")

  # docker compose --profile monitoring up

  metrics_token:
    <<: *efface
    profiles: [monitoring]
    restart: "no"
    entrypoint: [sh, -c]
    command:
      - >-
        file=/var/lib/efface/metrics/efface_metrics_token;
        test -s $$file || efface token create --role viewer --name prometheus > $$file
    volumes:
      - keys:/var/lib/efface/keys:ro
      - metrics_token:/var/lib/efface/metrics
    depends_on:
      service:
        condition: service_healthy

  prometheus:
    <<: *container
    profiles: [monitoring]
    image: prom/prometheus:latest
    user: nobody
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - metrics_token:/run/secrets:ro
      - prometheus:/prometheus
    depends_on:
      metrics_token:
        condition: service_completed_successfully
    healthcheck:
      <<: *health
      test: [CMD, promtool, check, ready]

  grafana:
    <<: *container
    profiles: [monitoring]
    image: grafana/grafana:latest
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus:
        condition: service_healthy
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  keys: # Back it up: without it, the database cannot be opened.
  keyring: # Back it up with `efface keyring backup`: without it, no record can be decrypted.
  journal: # Keep it when you restore the database: it has the forgets that the backup lacks.
  postgres:
  stores:
  models:
  metrics_token:
  prometheus:
  grafana:
