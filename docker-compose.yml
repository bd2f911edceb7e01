# Outlast on one machine. Fill in .env (see .env.example), then: docker compose up --build --wait
# docs/guides/operations.md says what each service does and what the workers are granted.
name: outlast

x-store-key: &store-key
  AWS_ACCESS_KEY_ID: outlast
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env, for example to the output of `openssl rand -hex 24`}

x-connections: &connections
  <<: *store-key
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  OUTLAST_STORE: s3://outlast/store
  TEMPORAL_ADDRESS: temporal:7233
  TEMPORAL_NAMESPACE: outlast
  OUTLAST_LOG_FORMAT: ${OUTLAST_LOG_FORMAT:-text}
  OUTLAST_CURRENCY: ${OUTLAST_CURRENCY:-}

x-outlast: &outlast
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-after-setup: &after-setup
  temporal-namespace: {condition: service_completed_successfully}
  s3-bucket: {condition: service_completed_successfully}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 12
  start_period: 60s

services:
  postgres:
    image: postgres:16.10
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: &postgres-password ${POSTGRES_PASSWORD:?set it in .env, for example to the output of `openssl rand -hex 24`}
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      # Over TCP, since the server that sets up a new volume listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]

  temporal-schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [/bin/sh, /deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: *postgres-password
    networks: [database]
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *postgres-password
      BIND_ON_IP: 0.0.0.0
      # Its four services run in one process, so they find each other here whatever address Docker gives.
      TEMPORAL_BROADCAST_ADDRESS: 127.0.0.1
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal.yaml
      LOG_LEVEL: warn
    networks: [default, database]
    ports: ["127.0.0.1:7233:7233"]
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal-schema: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, nc, -z, 127.0.0.1, "7233"]

  temporal-namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [/bin/sh, /deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: outlast
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: outlast
      TEMPORAL_NOTIFY_ON_NEW_VERSION: "false"
      # It has no login, and whoever can send a signal can approve.
      TEMPORAL_DISABLE_WRITE_ACTIONS: ${TEMPORAL_UI_READ_ONLY:-true}
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal-namespace: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, nc, -z, 127.0.0.1, "8080"]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway asks for a key, so the rest stays on the container's own loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      <<: *store-key
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
      # The gateway also has a gRPC port, which takes new access keys from anyone and cannot be turned off.
      # These make that port require TLS and give it no certificate, so that it serves nobody.
      WEED_GRPC_S3_CERT: /dev/null
      WEED_GRPC_S3_KEY: /dev/null
      WEED_GRPC_CA: /dev/null
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  s3-bucket:
    <<: *outlast
    command: [python, /deploy/bucket.py, /s3-volume]
    # It sets a flag on files that are SeaweedFS's, which takes root with Docker's usual capabilities.
    user: "0"
    cap_drop: [NET_RAW]
    environment: *connections
    volumes: ["./deploy:/deploy:ro", "s3:/s3-volume"]
    depends_on:
      s3: {condition: service_healthy}

  worker:
    <<: *outlast
    restart: unless-stopped
    command: outlast worker ${OUTLAST_APP:-}
    deploy:
      replicas: ${OUTLAST_WORKERS:-2}
    # The variables of your agents' tools and `secrets`.
    env_file: [{path: worker.env, required: false}]
    environment:
      <<: *connections
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
      OPENAI_BASE_URL: ${OPENAI_BASE_URL:-https://api.openai.com/v1}
      OUTLAST_MODEL: ${OUTLAST_MODEL:-}
      OUTLAST_SANDBOX: local
      # No sandbox may be given these hosts: it could approve its own calls there, or change its checkpoints.
      OUTLAST_RESERVED_HOSTS: temporal,temporal-ui,desk,s3
      OUTLAST_METRICS_ADDRESS: 0.0.0.0:9464
      BOT_REPOSITORY: ${BOT_REPOSITORY:-}
      BOT_FORGE: ${BOT_FORGE:-}
      BOT_TOKEN: ${BOT_TOKEN:-}
      BOT_APP_ID: ${BOT_APP_ID:-}
      BOT_VERIFY: ${BOT_VERIFY:-}
      BOT_DESK_URL: ${BOT_DESK_URL:-}
    volumes: ["${OUTLAST_APP_DIR:-./examples}:/app:ro", "./deploy:/deploy:ro"]
    # What bubblewrap needs to make each sandbox's namespaces. There is no Docker socket and no capability.
    security_opt:
      - no-new-privileges:true
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
    stop_grace_period: 40s
    depends_on: *after-setup
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "curl -fsS http://127.0.0.1:9464/metrics | grep -q temporal_num_pollers"]

  desk:
    <<: *outlast
    restart: unless-stopped
    command: [outlast, serve, --host, 0.0.0.0, --port, "8765"]
    environment:
      <<: *connections
      OUTLAST_TOKENS: ${OUTLAST_TOKENS:?set it in .env to name:token, with a token from `openssl rand -hex 24`}
      OUTLAST_TEMPORAL_UI: http://127.0.0.1:8233
      OUTLAST_FORGE_WEBHOOK_SECRET: ${OUTLAST_FORGE_WEBHOOK_SECRET:-}
    ports: ["127.0.0.1:8765:8765"]
    depends_on: *after-setup
    healthcheck:
      <<: *health
      # Every route needs a token, so a refusal is the sign of life.
      test: [CMD-SHELL, "curl -s -o /dev/null -w '%{http_code}' http://127.0.0.1:8765/api/about | grep -q 401"]

networks:
  database:
    internal: true

volumes:
  postgres:
  s3:
