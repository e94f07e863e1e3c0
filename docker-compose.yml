# First: (umask 077; echo "PICKET_DB_PASSWORD=$(openssl rand -hex 24)" > .env)
name: picket

x-picket: &picket
  build: .
  init: true
  restart: unless-stopped
  # The server waits up to 30 s for requests in flight.
  stop_grace_period: 45s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    PICKET_DATABASE_URL: postgresql://picket@postgres/picket
    # Beside the URL, where it needs no escaping.
    PGPASSWORD: &password ${PICKET_DB_PASSWORD:?set PICKET_DB_PASSWORD in .env}
    PICKET_DASK_SCHEDULER:
    PICKET_ALERT_RETENTION_DAYS:
    PICKET_AUDIT_RETENTION_DAYS:
    PICKET_JOB_RETENTION_DAYS:
    PICKET_INTERNAL_NETWORKS:
    PICKET_WEBHOOK_URL:
    PICKET_WEBHOOK_SECRET:
    # A path inside the container, such as /data/sinks.toml.
    PICKET_SINKS_FILE:
    PICKET_CONSOLE_URL:
    PICKET_SENSOR_TIMEOUT_MINUTES:
  volumes:
    # Compiled kernels, and the key that hashes command names. Back up /data/keys: it is not in
    # the database, and user profiles cannot be scored without it.
    - kernels:/data
  depends_on:
    postgres:
      condition: service_healthy

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: picket
      POSTGRES_DB: picket
      POSTGRES_PASSWORD: *password
    volumes:
      - registry:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while it initialises, the image runs a temporary server on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, picket]
      interval: 2s
      retries: 30

  api:
    <<: *picket
    command: [serve, --host, 0.0.0.0, --workers, "2", --no-job-worker]
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *picket
    command: [worker]
    # A process's priority has no effect between containers. Against the default of 1024, this
    # gives jobs about a quarter of a contended core.
    cpu_shares: 340
    healthcheck:
      disable: true

volumes:
  registry:
  kernels:
