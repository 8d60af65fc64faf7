# On a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  tenside:
    build:
      target: cuda
    environment:
      TENSIDE_DEVICE_MEMORY_LIMIT: 4GiB
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
