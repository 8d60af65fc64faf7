# Tenside on one host. It needs a `tokens` file and a `models` folder beside this file: see
# docs/serving.md. Other services of the project reach it at tenside:50051.
name: tenside

services:
  tenside:
    build:
      context: ../..
      target: cpu
    environment:
      TENSIDE_TOKEN_FILE: /run/secrets/tokens
      TENSIDE_VOLUME: models=/models
      TENSIDE_STORE: /var/lib/tenside
      TENSIDE_LOG_FORMAT: json
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9464:9464
    secrets: [tokens]
    volumes:
      - ./models:/models:ro
      - store:/var/lib/tenside
    # The server takes 80% of this as its own limit.
    mem_limit: 4g
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # Above the server's --shutdown-grace.
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  # It holds shared/. `docker compose down` keeps it, and `down --volumes` deletes it.
  store:

secrets:
  tokens:
    file: ./tokens
