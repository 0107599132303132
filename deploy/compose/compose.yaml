# A server on PostgreSQL, and with `--profile gpu` a worker on this machine's GPUs.
# The variables come from a file .env beside this one; see docs/deployment.md.
name: stagewatch

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: stagewatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, which the temporary server of the first start does not offer.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, stagewatch]
      interval: 5s
      retries: 12

  server:
    image: stagewatch-server
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: server}
    restart: unless-stopped
    init: true
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      STAGEWATCH_DATABASE_URL: postgresql://stagewatch@postgres/stagewatch
      PGPASSWORD: ${POSTGRES_PASSWORD}
      STAGEWATCH_TOKEN: ${ADMIN_TOKEN:?set it in .env}
    # Plain HTTP, so on loopback: other machines come through a TLS proxy.
    ports: ["127.0.0.1:8470:8470"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8470/healthz")
      interval: 10s
      start_period: 60s

  worker:
    profiles: [gpu]
    image: stagewatch-worker
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: worker}
    restart: unless-stopped
    init: true
    # Its name. A new container then finds the records that the old one had yet to deliver.
    hostname: ${WORKER_NAME:-compose-worker}
    depends_on:
      server: {condition: service_healthy}
    environment:
      STAGEWATCH_URL: http://server:8470
      STAGEWATCH_TOKEN: ${WORKER_TOKEN:-}
    volumes:
      - worker:/var/lib/stagewatch
      - ${DATA_DIR:-/data}:${DATA_DIR:-/data}:ro
    # A minute more than STAGEWATCH_STOP_TIMEOUT, the time that a run has to save.
    stop_grace_period: 16m
    shm_size: 16gb
    ulimits: {memlock: -1}
    cap_drop: [ALL]
    cap_add: [SYS_PTRACE]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  database:
  worker:
