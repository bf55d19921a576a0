# Runs callward as a proxy for the sample bank, with Redis and Jaeger. docs/deploying.md has the steps.
name: callward

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-callward: &callward
  <<: *locked-down
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  # The containers run as the owner of setup/, because no other user may read its keys.
  user: ${OWNER:?set OWNER to $$(id -u):$$(id -g)}

services:
  # The bank listens on loopback, and callward shares its network namespace, so only callward can reach it.
  bank:
    <<: *callward
    command: [demo, --bank, "127.0.0.1:3001"]
    networks: [default, store]
    ports: ["127.0.0.1:8443:8443"]

  callward:
    <<: *callward
    network_mode: service:bank
    environment:
      ISSUER: ${ISSUER:?set ISSUER to the URL of your identity provider}
    volumes:
      - ./callward.yaml:/etc/callward/callward.yaml:ro
      - ./setup:/etc/callward/setup
    depends_on:
      redis: {condition: service_healthy}
      jaeger: {condition: service_started}
    # callward drains for up to 25 seconds, and then sends its last spans and records.
    stop_grace_period: 40s

  redis:
    <<: *locked-down
    image: redis:7.4-alpine
    user: redis
    # callward refuses idempotency keys on a Redis that could evict their records or lose them in a restart.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    networks: [store]
    volumes: ["redis:/data"]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s}

  jaeger:
    <<: *locked-down
    image: jaegertracing/all-in-one:1.62.0
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      MEMORY_MAX_TRACES: 100000
    ports: ["127.0.0.1:16686:16686"]

networks:
  store: {internal: true}

volumes:
  redis:
