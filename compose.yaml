# Two replicas that share one Redis, on ports 8000 and 8001. keys.env must set PROXY_API_KEY,
# and ROTATOR_ADMIN_KEY if you want to make changes on the dashboard.
x-replica: &replica
  build: .
  env_file: keys.env
  environment:
    REDIS_URL: redis://redis:6379
  depends_on: [redis]
  restart: unless-stopped
  stop_grace_period: 30s # longer than ROTATOR_DRAIN_TIMEOUT

services:
  one:
    <<: *replica
    ports: ["127.0.0.1:8000:7860"]
    volumes: [one:/home/user] # keeps the keys that are added on its dashboard
  two:
    <<: *replica
    ports: ["127.0.0.1:8001:7860"]
    volumes: [two:/home/user]
  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes"]
    volumes: [redis:/data]
    restart: unless-stopped

volumes:
  one:
  two:
  redis:
