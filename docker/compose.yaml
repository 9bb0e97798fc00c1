# MODELS=/srv/models TARGET=/models/k SCORER=/models/u DUO_API_KEY=... docker compose -f docker/compose.yaml up
name: duoscore

services:
  duoscore:
    image: duoscore
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command:
      - serve
      - --http=0.0.0.0:8000
      - --target=${TARGET:?set TARGET to a folder under /models}
      - --scorer=${SCORER:-}
    environment:
      DUO_API_KEY: ${DUO_API_KEY:?set DUO_API_KEY to the key that callers must send}
    ports:
      - ${ADDRESS:-127.0.0.1:8000}:8000
    volumes:
      - ${MODELS:?set MODELS to the folder that holds the checkpoints}:/models:ro
      - kernels:/cache
    tmpfs:
      - /tmp
    read_only: true
    cap_drop: [ALL]
    init: true
    restart: unless-stopped
    # Longer than --drain-timeout-s.
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 30m
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  kernels:
